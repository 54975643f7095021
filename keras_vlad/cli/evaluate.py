"""The `keras-vlad evaluate` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info


def evaluate(
    model: options.Model,
    data: Annotated[Path, Argument(help="A place or face data set, or a benchmark.")],
    as_json: options.AsJson = False,
    report: Annotated[Path | None, Option(help="Also write an HTML report to this file.")] = None,
    radius: Annotated[float | None, Option(min=0, help="Match radius in meters. Default: 25.")] = None,
    verify: Annotated[bool, Option(help="Also measure recall after geometric verification.")] = True,
    queries: Annotated[Path | None, Option(help="Query images. DATA is then the database.")] = None,
    layout: options.Layout = None,
    images: options.Images = None,
    margin: Annotated[
        float, Option(min=0, help="Oxford, Paris: query box margin in pixels; inf for no crop.")
    ] = 0.0,
    every: options.Every = None,
    track: options.Track = None,
    offset: options.Offset = None,
    detector: options.DetectorFile = None,
    cropped: options.Cropped = False,
    weights: options.Weights = None,
    scaling: options.Scaling = None,
    image_size: options.ImageSize = None,
    device: options.Device = "cpu",
) -> None:
    """Evaluate a model: recall on places, mAP on objects, TAR and TPIR on faces."""
    from keras_vlad.data.sources import require_existing_path
    from keras_vlad.workflows import evaluate as workflow

    require_existing_path(data)
    embedder = options.open_cli_model(model, weights, image_size, device, scaling)
    benchmark = workflow.read_benchmark(
        data,
        embedder.info,
        queries=queries,
        layout=layout,
        images=images,
        margin=margin,
        every=every,
        track=track,
        offset=offset,
    )
    result = workflow.evaluate(
        embedder.select_fastest(workflow.count_images(benchmark), device),
        benchmark,
        radius=radius,
        report=report,
        verify=verify,
        detector=detector,
        cropped=cropped,
    )
    print(json.dumps({"model": embedder.info.name} | result.metrics) if as_json else result)
    if report:
        log_info(f"Wrote {report}.")
