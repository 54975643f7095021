"""Evaluation of a model on a place, object or face benchmark."""

from pathlib import Path
from typing import Unpack

from keras_vlad import data
from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError, reject_options
from keras_vlad.core.output_guard import REPORT, write_optional_output
from keras_vlad.data.benchmarks.objects import is_object_benchmark
from keras_vlad.data.reader import ReaderOptions
from keras_vlad.faces import Detector
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.workflows.evaluation.faces import evaluate_faces
from keras_vlad.workflows.evaluation.result import Evaluation
from keras_vlad.workflows.evaluation.retrieval import evaluate_objects, evaluate_places

Benchmark = data.Places | data.Objects | data.Templates


def read_benchmark(
    path: StrPath,
    info: ModelInfo,
    *,
    queries: StrPath | None = None,
    margin: float = 0.0,
    **options: Unpack[ReaderOptions],
) -> Benchmark:
    """Reads `path` as a benchmark for the model of `info`. The options are those of the `data` readers."""
    layout, images = options.get("layout"), options.get("images")
    if info.takes in ("images", "vectors"):
        reject_options(f"{info.name} compares face sets", queries=queries, layout=layout)
        return data.templates(path, images=images)
    if queries is None and layout is None and is_object_benchmark(Path(path)):
        return data.objects(path, images=images, margin=margin)
    return data.places(path, queries, **options)


def count_images(benchmark: Benchmark) -> int:
    """Returns the number of images to embed."""
    if isinstance(benchmark, data.Templates):
        return sum(map(len, benchmark.sets))
    return len(benchmark) if isinstance(benchmark, data.Places) else len(benchmark.database)


def evaluate(
    model: Embedder,
    benchmark: Benchmark,
    *,
    radius: float | None = None,
    report: StrPath | None = None,
    verify: bool = True,
    detector: StrPath | None = None,
    cropped: bool = False,
) -> Evaluation:
    """Embeds a benchmark and computes its metrics.

    Args:
        model: A zoo model, an `Encoder` or a classic model.
        benchmark: `data.places` for recall, `data.objects` for mAP, or `data.templates` for faces.
        radius: For places, the match radius in meters. Defaults to the benchmark's own, or 25.
        report: An `.html` file for a report with the curve and the best and worst matches.
        verify: For places, whether to also measure recall after verification, if there are local features.
        detector: A YuNet face detector file. Defaults to the one on the hub.
        cropped: Whether every image is a face crop, which skips detection.
    """
    with write_optional_output(report, REPORT) as temporary_path:
        if isinstance(benchmark, data.Places):
            result = evaluate_places(model, benchmark, radius, verify=verify)
        elif isinstance(benchmark, data.Objects):
            result = evaluate_objects(model, benchmark)
        elif isinstance(benchmark, data.Templates):
            result = evaluate_faces(model, benchmark, None if cropped else Detector(detector))
        else:
            raise InputError(
                f"`benchmark` must be data.places, .objects or .templates. Received: {benchmark!r}."
            )
        if temporary_path:
            result.write_report(temporary_path, str(model.info))
    return result
