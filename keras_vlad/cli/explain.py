"""The `keras-vlad explain` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info
from keras_vlad.core.quoting import quote_name


def explain(
    model: options.Model,
    images: Annotated[list[Path], Argument(help="Images or directories. Faces form one set.")],
    out: Annotated[Path, Option(help="Output figure: .png, .jpg, .pdf or .svg.")],
    detector: options.DetectorFile = None,
    cropped: options.Cropped = False,
    weights: options.Weights = None,
    scaling: options.Scaling = None,
    image_size: options.ImageSize = None,
    device: options.Device = "cpu",
) -> None:
    """Plot a place's saliency map and clusters, or the contribution of each face in a set."""
    from keras_vlad.media.file_discovery import list_images
    from keras_vlad.workflows import explain as workflow

    paths: list[Path] = []
    for path in images:
        paths += list_images(path, videos=True) if path.is_dir() else [path]
    embedder = options.open_cli_model(model, weights, image_size, device, scaling)
    for image, contribution in workflow.explain(embedder, paths, out, detector=detector, cropped=cropped):
        print(f"{contribution:6.1%}  {quote_name(str(image))}")
    log_info(f"Wrote {out}.")
