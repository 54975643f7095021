"""Recall on places, and mean average precision on objects."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.data import Objects, Places
from keras_vlad.data.deduplication import remove_duplicates
from keras_vlad.index.calibration.calibrator import is_verification_harmful
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.metrics.average_precision import compute_average_precisions
from keras_vlad.metrics.confidence_intervals import warn_if_small_sample
from keras_vlad.metrics.recall import Ranking
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.workflows.evaluation.ranking import MAX_UNREADABLE, embed_images, rank_places
from keras_vlad.workflows.evaluation.result import EXAMPLE_COUNT, Evaluation, Rate, get_short_name
from keras_vlad.workflows.reports import Curve, Section, Tile

_REPORTED_RANKS = (1, 5, 10, 20)
_MAX_RANK = 100
_CURVE_RANKS = (1, 2, 3, 4, *range(5, _MAX_RANK + 1, 5))
_RESULTS_PER_ROW = 5
_HARMFUL_VERIFICATION_NOTE = (
    " Verification would bring recall@1 down to {:.1%}, so the verified metrics use the descriptor ranking, "
    "as a calibrated index does. Pass such queries to `keras-vlad index --calibrate`, or use --no-verify."
)


def evaluate_places(model: Embedder, places: Places, radius: float | None, *, verify: bool) -> Evaluation:
    """Computes recall@N over all queries by descriptor and, with `verify`, after verification."""
    if places.kind != "metres" and radius not in (None, places.radius):
        raise InputError(
            f"`radius` needs positions, but the data has {places.kind}. Received: radius={radius}."
        )
    for indices in (places.database, places.queries):
        sample = [places.photos[index] for index in indices[:MAX_UNREADABLE]]
        if sample and all(isinstance(image, Path) and not image.exists() for image in sample):
            raise InputError(f"{sample[0]} does not exist. Pass the image directory with --images.")
    places = remove_duplicates(places)
    truth = places.get_ground_truth(radius)
    criteria = {"places": "of the same place", "frames": "within 2 frames"}
    criterion, has_positive = criteria.get(places.kind, f"within {truth.radius:g} m"), truth.has_positive()
    if not has_positive.any():
        raise InputError(f"No query has another image {criterion}. Check the positions and `radius`.")
    query_count, database_count = len(places.queries), len(places.database)
    warn_if_small_sample(query_count, "queries")
    ranking, verified, unreadable_count = rank_places(model, places.photos, truth, _MAX_RANK, verify=verify)

    rates = _compute_recall_rates(ranking, "recall_at_", "Recall@")
    if places.panoramas is not None and query_count % 3 == 0:  # Tokyo 24/7 cycles day, sunset and night.
        recall = ranking.is_correct[np.arange(query_count) % 3 > 0, 0].mean()
        rates.append(Rate("sunset_night_recall_at_1", "Recall@1 at sunset and night", float(recall)))
    database_text = "each other" if places.is_unsplit else f"{database_count:,} images"
    summary = f"{query_count:,} queries among {database_text}; a correct match is {criterion}."
    if no_positive_count := int((~has_positive).sum()):
        summary += f" {no_positive_count:,} queries have none, and count as misses."
    if verified:
        if is_verification_harmful(verified.is_correct[:, 0], ranking.is_correct[:, 0]):
            summary += _HARMFUL_VERIFICATION_NOTE.format(verified.compute_recall([1])[1])
        else:
            ranking = verified
        rates += _compute_recall_rates(ranking, "verified_recall_at_", "Verified recall@")
        coverage = ranking.compute_coverage(0.9)
        rates.append(Rate("answered_at_precision_90", "Answered at 90% precision", coverage))

    def format_location(query: int, index: int) -> str:
        if places.kind != "metres":
            return f", {places.kind[:-1]} {places.labels[index]}"
        return f", {truth.compute_distances(places.queries[query], index):,.0f} m away"

    # Sorted by the rank of the first correct match: confident hits are the best, confident misses the worst.
    ranks = np.where(ranking.is_correct.any(axis=1), ranking.is_correct.argmax(axis=1), _MAX_RANK)
    order = np.lexsort((ranking.scores[:, 0] * np.where(ranks == 0, -1, 1), ranks))
    best, worst = order[ranks[order] == 0], order[(ranks[order] > 0) & has_positive[order]][::-1]
    queries = [places.photos[index] for index in places.queries]
    counts = {"queries": query_count, "database": database_count, "queries_without_match": no_positive_count}
    return Evaluation(
        title="Place recognition",
        summary=summary + _format_unreadable(unreadable_count),
        rates=rates,
        counts=counts | {"unreadable": unreadable_count},
        curve=_create_recall_curve(ranking),
        sections=_create_sections(ranking, queries, places.photos, best, worst, format_location),
    )


def evaluate_objects(model: Embedder, objects: Objects) -> Evaluation:
    """Computes mean average precision over the queries that have positives."""
    images = list(dict.fromkeys(objects.database + objects.queries))  # Holidays' queries are in its database.
    index_by_image = {image: index for index, image in enumerate(images)}
    descriptors, unreadable_count = embed_images(model, images)
    queries = descriptors[[index_by_image[query] for query in objects.queries]]
    database = descriptors[: len(objects.database)]
    precisions, ranking = compute_average_precisions(
        queries, database, objects.positives, objects.ignored, top=_MAX_RANK
    )
    order = np.argsort(-precisions)[: np.isfinite(precisions).sum()]
    if not len(order):
        raise InputError("Cannot compute mAP: no query has a positive.")
    best, worst = np.array_split(order, 2)
    summary = f"{len(order):,} queries among {len(database):,} images."
    return Evaluation(
        title="Object retrieval",
        summary=summary + _format_unreadable(unreadable_count),
        rates=[Rate("map", "mAP", float(precisions[order].mean()))],
        counts={"queries": len(order), "database": len(database), "unreadable": unreadable_count},
        curve=_create_recall_curve(ranking),
        sections=_create_sections(ranking, objects.queries, objects.database, best, worst[::-1]),
    )


def _compute_recall_rates(ranking: Ranking, key_prefix: str, label_prefix: str) -> list[Rate]:
    recalls = ranking.compute_recall(_REPORTED_RANKS)
    return [Rate(f"{key_prefix}{n}", f"{label_prefix}{n}", recall) for n, recall in recalls.items()]


def _create_recall_curve(ranking: Ranking) -> Curve:
    return Curve(_CURVE_RANKS, list(ranking.compute_recall(_CURVE_RANKS).values()), "N", "Recall@N")


def _format_unreadable(count: int) -> str:
    return f" Unreadable images, which match nothing: {count}." if count else ""


def _create_sections(
    ranking: Ranking,
    queries: Sequence[ImageInput],
    images: Sequence[ImageInput],
    best: np.ndarray,
    worst: np.ndarray,
    format_location: Callable[[int, int], str] = lambda query, index: "",
) -> list[Section]:
    def create_row(query: int) -> list[Tile]:
        tiles = [Tile([queries[query]], f"Query\n{get_short_name(queries[query])}")]
        for rank, index in enumerate(ranking.indices[query, :_RESULTS_PER_ROW]):
            if index >= 0:
                score, name = ranking.scores[query, rank], get_short_name(images[index])
                caption = f"{score:.2f}{format_location(query, index)}\n{name}"
                tiles.append(Tile([images[index]], caption, bool(ranking.is_correct[query, rank])))
        return tiles

    return [
        Section("Best matches", [create_row(query) for query in best[:EXAMPLE_COUNT]]),
        Section("Worst matches", [create_row(query) for query in worst[:EXAMPLE_COUNT]]),
    ]
