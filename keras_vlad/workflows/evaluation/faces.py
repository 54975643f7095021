"""Face verification (1:1) and identification (1:N) on templates."""

from dataclasses import replace

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.data import Templates
from keras_vlad.faces import Detector, pool_faces
from keras_vlad.faces.templates import NO_FACES_MESSAGE
from keras_vlad.metrics import verification
from keras_vlad.metrics.confidence_intervals import warn_if_small_sample
from keras_vlad.metrics.identification import evaluate_identification
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.workflows.evaluation.result import EXAMPLE_COUNT, Evaluation, Rate, get_short_name
from keras_vlad.workflows.reports import Curve, Section, Tile

_MAX_TILE_FACES = 5
_MAX_FAR_EXPONENT = 6


def evaluate_faces(model: Embedder, templates: Templates, detector: Detector | None) -> Evaluation:
    """Computes 1:1 metrics if `templates` has pairs, and 1:N metrics if it has galleries.

    With a `detector`, the images need not be cropped. A set without a face is counted, and matches nothing.
    """
    input_kind = "vectors" if isinstance(templates.sets[0], np.ndarray) else "images"
    if model.info.takes != input_kind:
        raise InputError(f"Received sets of {input_kind}, and {model.info.name} takes {model.info.takes}.")
    if input_kind == "vectors":
        descriptors = model.embed_sets(templates.sets, tracks=templates.tracks)
    else:
        descriptors, templates = _embed_templates(model, templates, detector)

    rates: list[Rate] = []
    sections: list[Section] = []
    curve = None
    if len(templates.pairs):
        scores = verification.compute_pair_scores(descriptors, templates.pairs)
        rates, curve = _compute_verification_rates(scores, templates)
        sections = _create_sections(scores, templates) if input_kind == "images" else []
    if templates.person_ids is not None and templates.probes is not None:
        result = evaluate_identification(
            descriptors, templates.person_ids, templates.galleries, templates.probes
        )
        rates += [Rate(f"rank_{n}", f"Rank-{n}", value) for n, value in result.rank_accuracy.items()]
        for fpir, tpir in result.tpir_at_fpir.items():
            name = f"1e{np.log10(fpir):.0f}"
            rates.append(Rate(f"tpir_at_fpir_{name}", f"Identified at {name} false positives", tpir))
    genuine_count = int(templates.is_genuine.sum())
    counts = {"sets": len(templates), "pairs": len(templates.pairs), "same_pairs": genuine_count}
    summary = "{sets:,} sets; {pairs:,} pairs, {same_pairs:,} of them of one person.".format_map(counts)
    return Evaluation(
        title="Face recognition", summary=summary, rates=rates, counts=counts, curve=curve, sections=sections
    )


def _embed_templates(
    model: Embedder, templates: Templates, detector: Detector | None
) -> tuple[np.ndarray, Templates]:
    """Returns each set's descriptor, and `templates` with the detected faces in place of the images."""
    descriptors, sets = np.zeros((len(templates), model.info.dim), np.float32), list(templates.sets)
    for index, pooled in enumerate(pool_faces(model, detector, [*map(list, sets)], tracks=templates.tracks)):
        for error in pooled.errors:
            log_warning(f"Skipped: {error}")
        if pooled.descriptor is not None:
            descriptors[index] = pooled.descriptor
            sets[index] = [face.image_source for face in pooled.members]
    if not descriptors.any():
        raise InputError(NO_FACES_MESSAGE)
    return descriptors, replace(templates, sets=sets)


def _compute_verification_rates(scores: np.ndarray, templates: Templates) -> tuple[list[Rate], Curve]:
    genuine, impostor = scores[templates.is_genuine], scores[~templates.is_genuine]
    warn_if_small_sample(len(genuine), "genuine pairs")
    if len(impostor) < 100:
        log_warning(f"Only {len(impostor)} impostor pairs: too few to measure a false-accept rate of 0.01.")
    # A false-accept rate below 1 / len(impostor) cannot be measured.
    max_exponent = int(np.clip(np.log10(max(len(impostor), 1)), 2, _MAX_FAR_EXPONENT))
    far_names = [f"1e-{exponent}" for exponent in range(max_exponent, 0, -1)]
    curve_fars = np.logspace(-max_exponent, 0, 20 * max_exponent + 1).tolist()
    fars = [*map(float, far_names), *curve_fars]
    tar_by_far = verification.compute_tar_from_scores(genuine, impostor, fars)
    rates = [
        Rate(f"tar_at_far_{name}", f"True accepts at {name} false accepts", tar_by_far[float(name)])
        for name in far_names
    ]
    if templates.folds is not None:
        accuracies = verification.compute_fold_accuracies(scores, templates.is_genuine, templates.folds)
        rates.append(Rate("accuracy", f"Accuracy over {len(accuracies)} folds", float(accuracies.mean())))
        rates.append(Rate("accuracy_deviation", "Its standard deviation", float(accuracies.std())))
    curve_tars = [tar_by_far[far] for far in curve_fars]
    return rates, Curve(curve_fars, curve_tars, "False-accept rate", "True-accept rate", log_x=True)


def _create_sections(scores: np.ndarray, templates: Templates) -> list[Section]:
    def create_tile(set_index: int, prefix: str = "") -> Tile:
        faces = list(templates.sets[set_index])
        return Tile(faces[:_MAX_TILE_FACES], f"{prefix}{get_short_name(faces[0])}, set of {len(faces):,}")

    def create_section(heading: str, mask: np.ndarray, sort_keys: np.ndarray) -> Section:
        keys, count = np.where(mask, sort_keys, np.nan), min(EXAMPLE_COUNT, int(mask.sum()))
        selected = np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
        selected = selected[np.argsort(keys[selected])[:count]]
        pairs = zip(templates.pairs[selected], scores[selected], strict=True)
        rows = [[create_tile(a), create_tile(b, f"Score {score:.2f}. ")] for (a, b), score in pairs]
        return Section(heading, rows)

    return [
        create_section("Best matches: genuine pairs, highest scores", templates.is_genuine, -scores),
        create_section("Worst matches: genuine pairs, lowest scores", templates.is_genuine, scores),
        create_section("Worst matches: impostor pairs, highest scores", ~templates.is_genuine, -scores),
    ]
