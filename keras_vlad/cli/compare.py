"""The `keras-vlad compare` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info


def compare(
    model: options.Model,
    a: Annotated[Path, Argument(help="An image, a video, or a directory such as one person's faces.")],
    b: Annotated[Path, Argument(help="The second input, in the same forms.")],
    out: Annotated[Path | None, Option(help="Plot both inputs and their matches to this .png file.")] = None,
    as_json: options.AsJson = False,
    detector: options.DetectorFile = None,
    cropped: options.Cropped = False,
    weights: options.Weights = None,
    scaling: options.Scaling = None,
    image_size: options.ImageSize = None,
    device: options.Device = "cpu",
) -> None:
    """Test whether two places, faces or face sets match."""
    from keras_vlad.data.sources import require_existing_path
    from keras_vlad.workflows import compare as workflow

    a, b = require_existing_path(a), require_existing_path(b)
    embedder = options.open_cli_model(model, weights, image_size, device, scaling).select_fastest(2, device)
    result = workflow.compare(embedder, a, b, out=out, detector=detector, cropped=cropped)
    print(json.dumps(result.to_json()) if as_json else result)
    if out:
        log_info(f"Wrote {out}.")
