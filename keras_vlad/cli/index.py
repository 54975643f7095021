"""The `keras-vlad index` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info

DEFAULT_FALSE_ACCEPT_RATE = 0.01


def index(
    model: options.Model,
    source: Annotated[Path, Argument(help="A directory, a video, or a CSV with positions or identities.")],
    out: Annotated[Path, Option(metavar="DIR", help="Index directory. Rerun to update or resume.")],
    calibrate: Annotated[
        Path | None, Option(metavar="IMAGES", help="Queries to calibrate the match threshold on.")
    ] = None,
    false_accept_rate: Annotated[float | None, Option(help="For calibration. Default: 0.01.")] = None,
    radius: Annotated[float, Option(help="Match radius for calibration, in meters.")] = 25,
    frames: Annotated[int, Option(help="Match radius in frames, for data without positions.")] = 2,
    compress: Annotated[bool, Option("--compress", help="Build an IVF-PQ index for faster search.")] = False,
    float16: Annotated[bool, Option("--float16", help="Store descriptors as float16.")] = False,
    sets: Annotated[bool | None, Option(help="Pool the faces of each person into one entry.")] = None,
    verify: Annotated[bool | None, Option(help="Store local features for geometric verification.")] = None,
    every: options.Every = None,
    track: options.Track = None,
    offset: options.Offset = None,
    layout: options.Layout = None,
    images: options.Images = None,
    detector: options.DetectorFile = None,
    cropped: options.Cropped = False,
    weights: options.Weights = None,
    scaling: options.Scaling = None,
    image_size: options.ImageSize = None,
    device: options.Device = "cpu",
    scheduler: options.Scheduler = None,
) -> None:
    """Build or update an index of images."""
    from keras_vlad.data.sources import require_existing_path
    from keras_vlad.index.index import Index
    from keras_vlad.index.search.thresholds import compute_min_impostor_count

    rate = DEFAULT_FALSE_ACCEPT_RATE if false_accept_rate is None else false_accept_rate
    compute_min_impostor_count(rate)  # Validates the arguments before the long indexing run.
    require_existing_path(source)
    require_existing_path(calibrate or source)
    embedder = options.open_cli_model(model, weights, image_size, "cpu" if scheduler else device, scaling)
    try:
        index = Index.build(
            embedder,
            source,
            out,
            sets=sets,
            verify=verify,
            every=every,
            detector=detector,
            cropped=cropped or None,
            track=track,
            offset=offset,
            layout=layout,
            images=images,
            float16=float16,
            device=device,
            scheduler=scheduler,
        )
    except KeyboardInterrupt:
        log_info("Interrupted. Progress is saved: run the same command to resume.")
        raise
    if compress:
        recall = index.compress()
        print(f"Compressed: for stored images, a search finds {recall:.1%} of the exact ten nearest.")
        index.save(out)
    if calibrate or false_accept_rate:
        calibration = index.calibrate(calibrate, false_accept_rate=rate, radius=radius, frames=frames)
        print(f"Calibrated: {calibration}.")
        index.save(out)
    if index.caution:
        log_info(index.caution)
    print(f"{out} holds {len(index):,} entries.")
