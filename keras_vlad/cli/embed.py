"""The `keras-vlad embed` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_warning
from keras_vlad.core.quoting import quote_name


def embed(
    model: options.Model,
    source: Annotated[Path, Argument(help="A directory or a video. A face model pools each subdirectory.")],
    out: Annotated[Path, Option(help="A .npy file with rows in sorted path order, or hloc's .h5.")],
    names: Annotated[bool, Option("--names", help="Print the name of each row.")] = False,
    every: options.Every = None,
    detector: options.DetectorFile = None,
    cropped: options.Cropped = False,
    weights: options.Weights = None,
    scaling: options.Scaling = None,
    image_size: options.ImageSize = None,
    device: options.Device = "cpu",
    scheduler: options.Scheduler = None,
) -> None:
    """Write a descriptor for each image in a directory."""
    from keras_vlad.workflows.embed import embed_folder

    embedder = options.open_cli_model(model, weights, image_size, "cpu" if scheduler else device, scaling)
    row_names = embed_folder(
        embedder,
        source,
        out,
        device=device,
        scheduler=scheduler,
        every=every,
        detector=detector,
        cropped=cropped,
    )
    if not names:
        print(f"Wrote {out}")
        return
    lines = [quote_name(name) for name in row_names]
    if lines != row_names:
        log_warning('Names that have a line separator or start with " are printed as JSON strings.')
    print("\n".join(lines))
