"""Training a place, face or classic model, from a name or file to a saved file."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from keras_vlad import data
from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError, reject_options
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.core.output_guard import CLASSIC_MODEL, KERAS_MODEL, write_output
from keras_vlad.data.benchmarks.faces import find_protocol_file
from keras_vlad.data.deduplication import remove_duplicates
from keras_vlad.data.reader import read_items
from keras_vlad.metrics.confidence_intervals import check_reduced_recall, warn_if_small_sample
from keras_vlad.metrics.recall import compute_recall_logs
from keras_vlad.model_loader import get_model_format, open_model
from keras_vlad.runtime.embedder import Embedder

Metrics = dict[str, float]

_RECALL_KEY = "val_recall_at_1"


def train(
    model: StrPath,
    source: StrPath,
    out: StrPath,
    *,
    val: StrPath | None = None,
    epochs: int | None = None,
    recipe: str | None = None,
    dim: int | None = None,
    layout: str | None = None,
    every: float | None = None,
    track: StrPath | None = None,
    offset: float | None = None,
    detector: StrPath | None = None,
    cropped: bool = False,
    weights: StrPath | None = None,
    scaling: str | None = None,
    image_size: tuple[int, int] | None = None,
    seed: int = 0,
    **recipe_fields: float | str | None,
) -> Metrics:
    """Trains `model` on `source`, saves it to `out`, and returns the saved model's validation metrics.

    After an interruption, the same call resumes from a checkpoint beside `out`, which is deleted on success.

    Args:
        model: A zoo or classic name, or a `.keras` or `.npz` file.
        source: Data for `data.places` or `data.identities`. With `epochs=0` or a classic model, which only
            fit a vocabulary, any directory of images.
        out: A `.keras` file, or `.npz` for a classic model.
        val: Validation data. Defaults to a held-out part of `source`.
        epochs: Number of epochs. Defaults to the recipe's.
        recipe: `"default"`, `"long"` or `"paper"`.
        dim: Dimension to reduce the descriptor to.
        layout: As in `data.places`.
        every: As in `data.places`.
        track: As in `data.places`.
        offset: As in `data.places`.
        detector: A YuNet face detector file. Defaults to the one on the hub.
        cropped: Whether every image is a face crop, which skips detection.
        weights: As in `zoo.build`.
        scaling: As in `zoo.build`.
        image_size: As in `zoo.build`.
        seed: Random seed. The same seed gives the same model.
        **recipe_fields: Overrides of the fields of `PlaceRecipe` or `SetRecipe`, as in `model.fit`.
    """
    if (model_format := get_model_format(model)) == "onnx":
        raise InputError(
            f"An exported model cannot be trained. Use a zoo name or .keras file. Received: {model}."
        )
    is_keras, checkpoint = model_format == "keras", Path(f"{out}.checkpoint")
    has_epochs = is_keras and epochs != 0
    reader_options: dict[str, Any] = {"layout": layout, "every": every, "track": track, "offset": offset}
    settings: dict[str, Any] = {"epochs": epochs, "recipe": recipe}
    fit_options = {name: value for name, value in settings.items() if value is not None}
    fit_options |= recipe_fields | {"seed": seed, "checkpoint": checkpoint if has_epochs else None}
    load_model = partial(open_model, model, weights=weights, scaling=scaling, image_size=image_size)
    kind = KERAS_MODEL if is_keras else CLASSIC_MODEL
    with write_output(out, kind, inputs=[model, source, val, weights, track, detector]) as temporary_path:
        network: Any = load_model()
        if is_keras:
            vocabulary = network.vocabulary or "-"
            log_info(f"Model: {network.name} (weights: {network.origin}; vocabulary: {vocabulary})")
            network.compile()  # Discards a saved optimizer in favor of the recipe's.
        if is_keras and network.preset.pools_sets:
            reject_options(f"{network.name} is a face model", dim=dim, **reader_options)
            metrics = _fit_faces(network, source, val, detector, cropped, fit_options)
        else:
            reject_options(f"{network.name} is a place model", detector=detector, cropped=cropped or None)
            val_places = data.places(val, **reader_options) if val else None
            if has_epochs:
                places = data.places(source, **reader_options)
                network.fit(places, validation_data=val_places, dim=dim, **fit_options)
                metrics = _get_validation_metrics(network)
            else:
                reject_options("Only a vocabulary or a whitening is fitted", recipe=recipe, **recipe_fields)
                images = _read_adaptation_data(source, reader_options)
                network, metrics = _adapt_model(network, load_model, images, val_places, dim, seed)
        network.save(temporary_path)
    if has_epochs:
        checkpoint.unlink(missing_ok=True)
    log_info(f"Wrote {out}: {network.info}")
    return metrics


def _get_validation_metrics(model: Any) -> Metrics:
    logs = model.kept_logs
    return {key: logs[key] for key in logs if key.startswith("val_") and key != "val_loss"}


def _fit_faces(
    model: Any, source: StrPath, val: StrPath | None, detector: StrPath | None, cropped: bool, options: dict
) -> Metrics:
    from keras_vlad import faces

    face_detector = None if cropped or not model.trunk else faces.Detector(detector)
    recognizer = model if model.trunk and model.vocabulary != "none" and not model.info.caution else None
    identities = faces.aligned_people(data.identities(source), face_detector, recognizer)
    validation_data: data.Identities | data.Templates | None = None
    if val and find_protocol_file(Path(val)):
        validation_data = faces.align_templates(data.templates(val), face_detector, recognizer)
    elif val:
        validation_data = faces.aligned_people(data.identities(val), face_detector, recognizer)
    model.fit(identities, validation_data=validation_data, **options)
    return _get_validation_metrics(model)


def _read_adaptation_data(source: StrPath, reader_options: dict[str, Any]) -> Any:
    """Returns all images of `source`, as places if all have a position, which improves the whitening."""
    images = [item.photo for item in read_items(source, **reader_options)]
    with suppress(InputError):
        if len(places := data.places(source, **reader_options)) == len(images):
            return places
    return images


def _adapt_model(
    model: Any, reload: Callable[[], Any], images: Any, val: data.Places | None, dim: int | None, seed: int
) -> tuple[Any, Metrics]:
    """Fits the vocabulary and the whitening without training. Returns the model to save and its metrics."""
    val = val and remove_duplicates(val)
    if val:
        warn_if_small_sample(len(val.queries), "validation queries")
    baseline = metrics = _compute_recall(model, val) if model.vocabulary != "none" else {}
    if not (dim and model.vocabulary in ("fitted", "")):
        model.adapt(images, seed=seed)
        metrics = _compute_recall(model, val)
        if baseline and metrics[_RECALL_KEY] < baseline[_RECALL_KEY]:
            log_warning(
                f"The refitted vocabulary lowers recall@1 from {baseline[_RECALL_KEY]:.1%} to "
                f"{metrics[_RECALL_KEY]:.1%}. Keeping the original vocabulary."
            )
            model, metrics = reload(), baseline
    if dim:
        model.whiten(images, dim)
        baseline, metrics = baseline or metrics, _compute_recall(model, val)
        if val:
            check_reduced_recall(dim, metrics[_RECALL_KEY], baseline[_RECALL_KEY], len(val.queries))
    return model, metrics


def _compute_recall(model: Embedder, val: data.Places | None) -> Metrics:
    if val is None:
        return {}
    embedder = model.select_fastest(len(val))
    descriptors = embedder.embed(val.photos, on_error=lambda _, error: log_warning(f"Skipped: {error}"))
    return compute_recall_logs(descriptors, val.get_ground_truth(), "val_")
