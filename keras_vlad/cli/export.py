"""The `keras-vlad export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import keras_vlad
from keras_vlad.cli import options
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.runtime import Precision, Target


def export(
    model: Annotated[str, Argument(help="A zoo name or a .keras file.")],
    out: Annotated[Path, Argument(help="Output .onnx file, or a directory with --saved-model.")],
    target: Annotated[Target, Option(help="Hardware to optimize the graph for.")] = "portable",
    precision: Annotated[Precision, Option(help="Backbone precision. int8 needs --photos.")] = "float32",
    photos: Annotated[Path | None, Option(help="Images for the parity check and int8 calibration.")] = None,
    saved_model: Annotated[bool, Option("--saved-model", help="Write a TensorFlow SavedModel.")] = False,
    weights: options.Weights = None,
    scaling: options.Scaling = None,
    image_size: options.ImageSize = None,
) -> None:
    """Export a model to ONNX or SavedModel, and check its parity with Keras."""
    from keras_vlad.model_loader import get_model_format, open_model

    if saved_model and (target, precision) != ("portable", "float32"):
        raise InputError("--target and --precision are for ONNX files. Leave them out with --saved-model.")
    if not saved_model and out.suffix.lower() != ".onnx":
        raise InputError(f"OUT must end in .onnx, unless --saved-model is given. Received: {out}.")
    if get_model_format(model) != "keras":
        raise InputError(f"Only a zoo name or a .keras file can be exported. Received: {model}.")
    size = options.parse_image_size(image_size)
    network = open_model(model, weights=weights, image_size=size, scaling=scaling)
    log_info(f"Model: {network.info}")
    if saved_model:
        print(keras_vlad.export.to_saved_model(network, out, photos=photos))
    else:
        print(keras_vlad.export.to_onnx(network, out, target=target, precision=precision, photos=photos))
