"""Arguments and options that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info

if TYPE_CHECKING:
    from keras_vlad.runtime.embedder import Embedder

Model = Annotated[str, Argument(help="A zoo name, a .keras, .onnx or .npz file, or hf://owner/name.")]
Weights = Annotated[str | None, Option(help="With a zoo name: published weights, or a weights file.")]
ImageSize = Annotated[str | None, Option(metavar="HxW", help="Resize every image to this, such as 480x640.")]
IndexDirectory = Annotated[Path, Argument(metavar="DIR", help="An index built by `keras-vlad index`.")]
Device = Annotated[str, Option(help="cpu or cuda.")]
Every = Annotated[
    float | None, Option(metavar="SECONDS", help="Video sampling interval. Default: 0.5. 0 uses all frames.")
]
Track = Annotated[Path | None, Option(help="GPX track of a video. Default: the one with the video's name.")]
Offset = Annotated[float | None, Option(metavar="SECONDS", help="Track time minus video time.")]
Layout = Annotated[str | None, Option(help="Data set layout, if it is ambiguous: gps, places or frames.")]
Images = Annotated[Path | None, Option(help="Root directory of the image paths in a table.")]
Scaling = Annotated[str | None, Option(help="Input scaling of ghostvlad_onnx: imagenet, arcface or raw.")]
DetectorFile = Annotated[
    Path | None, Option("--detector", metavar="F.onnx", help="YuNet face detector. Default: from the hub.")
]
Cropped = Annotated[bool, Option("--cropped", help="Treat every image as a face crop, and skip detection.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Extract features on this Dask cluster.")]


def open_cli_model(
    model: str, weights: str | None, image_size: str | None, device: str = "cpu", scaling: str | None = None
) -> Embedder:
    """Opens MODEL for inference, and logs its summary."""
    from keras_vlad.model_loader import open_for_inference

    size = parse_image_size(image_size)
    embedder = open_for_inference(model, device=device, weights=weights, image_size=size, scaling=scaling)
    log_info(f"Model: {embedder.info}")
    return embedder


def parse_image_size(text: str | None) -> tuple[int, int] | None:
    """Parses `"480x640"` as `(height, width)`. A single number is a square."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:[xX,](\d+))?", text)):
        raise InputError(f"--image-size must be HEIGHTxWIDTH, such as 480x640. Received: {text!r}.")
    return int(match[1]), int(match[2] or match[1])
