"""Calibration of an index's match threshold, and the test of whether verification lowers its accuracy."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.special import bdtr, expit, logit

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.data.item import Item
from keras_vlad.data.reader import read_items
from keras_vlad.index.calibration.ground_truth import CalibrationGroundTruth
from keras_vlad.index.extraction.extractor import EntryFeatures, get_extractor_class
from keras_vlad.index.search.knn import CandidateFilter
from keras_vlad.index.search.pipeline import RankedCandidates, get_unverified_measure, search_entries
from keras_vlad.index.search.thresholds import compute_min_impostor_count, estimate_threshold
from keras_vlad.index.storage.metadata import Calibration
from keras_vlad.index.storage.relocation import resolve_record
from keras_vlad.index.storage.store import Store

_MAX_QUERIES = 10_000
_DUPLICATE_COSINE = 0.999  # A query at this similarity is a copy of the entry, whatever its position.
_CANDIDATE_COUNT = 6
_SIGNIFICANCE_LEVEL = 0.025


def sample_unindexed_items(source: StrPath, store: Store) -> list[Item]:
    """Samples the items of a directory or table that are not in `store`, as entries or as set members."""
    indexed = {resolve_record(record, store).get("path") for record in store.iter_records()}
    items = []
    for item in read_items(source, people=get_extractor_class(store.metadata.model_info).embeds_faces):
        path = Path(str(item.path))
        if indexed.isdisjoint(map(str, (path, *path.parents))):
            items.append(item)
    if not items:
        raise InputError(f"All images in {source} are in the index. Pass others, or none to use its entries.")
    return [items[i] for i in np.sort(np.random.default_rng(0).permutation(len(items))[:_MAX_QUERIES])]


class _LabeledQueries:
    """The usable `queries` and their ground truth, or else up to `limit` evenly spaced entries of `store`."""

    def __init__(
        self, store: Store, queries: Sequence[EntryFeatures] | None, radius: float, frames: int, limit: int
    ) -> None:
        readable = [query for query in queries or () if query.descriptor is not None]
        if queries is not None and not readable:
            raise InputError("None of the calibration images can be read.")
        ids, entries = store.get_entry_ids(), [Item.from_record(record) for record in store.iter_records()]
        truth = CalibrationGroundTruth.from_items(entries, ids, [q.item for q in readable], radius, frames)
        if readable:
            indices = np.flatnonzero([np.any(query.descriptor) for query in readable])
        else:
            indices = np.linspace(0, len(ids) - 1, min(len(ids), limit), dtype=int)
            indices = indices[~np.isin(ids[indices], store.get_hidden_ids())]
        indices = indices[~np.isnan(truth.query_points[indices, 0])]
        indices = indices[np.argsort(truth.query_points[indices, 0], kind="stable")]  # Frames in order.
        self.truth = replace(truth, query_points=truth.query_points[indices])
        self.self_ids = np.full(len(indices), -1) if readable else ids[indices]  # -1 if not an entry.
        self._store, self._queries = store, [readable[i] for i in indices] if readable else []

    @cached_property
    def _features(self) -> tuple[np.ndarray, list[bytes]]:
        descriptors = [q.descriptor for q in self._queries] or self._store.descriptors.take(self.self_ids)
        local = [q.local for q in self._queries] or self._store.local_features.take(self.self_ids)
        return np.array(descriptors, np.float32), local

    def search(self, *, verify: bool, candidate_filter: CandidateFilter | None = None) -> RankedCandidates:
        """Searches the store. The default filter excludes each query's own entry."""
        descriptors, local = self._features
        local = local if verify else [b""] * len(descriptors)
        is_allowed = candidate_filter or (lambda query_indices, ids: ids != self.self_ids[query_indices])
        return search_entries(self._store, descriptors, local, _CANDIDATE_COUNT, candidate_filter=is_allowed)

    def search_with_best_mode(self) -> RankedCandidates:
        """Searches with verification unless it is significantly worse, which is recorded in the metadata."""
        self._store.update_metadata(verification_harms=None)
        verified, unverified = self.search(verify=True), self.search(verify=False)
        after, before = (self.truth.is_correct(ranked.entry_ids[:, 0]) for ranked in (verified, unverified))
        # Frame numbers mislabel revisits within the index, and every match of an unaligned sequence.
        is_mislabeled = self.truth.kind == "frames" and (not self._queries or 2 * before.sum() < len(before))
        if is_mislabeled or not is_verification_harmful(after, before):
            return verified
        log_warning("Verification lowers recall@1 on these images, so it is disabled for this index.")
        self._store.update_metadata(verification_harms=True)
        return unverified


def is_verification_harmful(verified: np.ndarray, unverified: np.ndarray) -> bool:
    """Returns whether verification breaks more queries than it fixes, by a sign test on correctness masks."""
    fixed_count, broken_count = int((verified & ~unverified).sum()), int((unverified & ~verified).sum())
    return bool(bdtr(fixed_count, fixed_count + broken_count, 0.5) < _SIGNIFICANCE_LEVEL)


def disable_verification_if_harmful(store: Store) -> None:
    """Queries a store that has positions with a sample of its entries, and disables harmful verification."""
    if store.metadata.calibration is None and len(store) >= 50:
        with suppress(InputError):  # The positions may use incompatible coordinate systems.
            sample = _LabeledQueries(store, None, radius=25.0, frames=2, limit=min(len(store) // 4 + 40, 200))
            if sample.truth.kind == "positions":
                sample.search_with_best_mode()


def calibrate_store(
    store: Store,
    queries: Sequence[EntryFeatures] | None,
    *,
    false_accept_rate: float,
    radius: float,
    frames: int,
) -> Calibration:
    """Estimates the match threshold from `queries`, or from the entries of `store` if they are `None`.

    Queries of places or people that are not in the store provide the impostor scores. If there are too few,
    every query serves as an impostor, with the entries of its own place or person excluded.
    """
    if not len(store):
        raise InputError("The index is empty, so it cannot be calibrated.")
    labeled = _LabeledQueries(store, queries, radius, frames, _MAX_QUERIES)
    ranked, truth = labeled.search_with_best_mode(), labeled.truth
    is_correct = truth.is_correct(ranked.entry_ids[:, 0])
    has_positive = truth.count_positives() > (labeled.self_ids >= 0)
    if truth.kind == "frames":  # Frame numbers do not reveal loops or a different velocity, but matches do.
        truth = truth.add_revisits(ranked.entry_ids)
        truth = truth.add_revisits(labeled.search(verify=True, candidate_filter=truth.is_negative).entry_ids)
    if queries is not None and is_correct.sum() < 0.5 * truth.is_revisit().sum():
        log_info("The two sequences are not aligned by frame number, so they were aligned by their matches.")
        has_positive[:] = False
    else:
        log_info(f"A match is correct if it is {truth.description}.")
    is_impostor = _select_impostors(truth, false_accept_rate, are_entries=queries is None)

    def compute_threshold(*, verify: bool) -> float:
        negatives = labeled.search(verify=verify, candidate_filter=truth.is_negative)
        is_usable = is_impostor & (negatives.entry_ids[:, 0] >= 0) & (negatives.is_verified == verify)
        is_usable &= negatives.scores[:, 0] < _DUPLICATE_COSINE
        confidences, subject_count = negatives.confidences[is_usable, 0], truth.count_subjects(is_usable)
        if verify:  # Logits are approximately normal, and confidences are not.
            return float(expit(estimate_threshold(logit(confidences), false_accept_rate, subject_count)))
        return estimate_threshold(confidences, false_accept_rate, subject_count)

    is_verified = bool(2 * ranked.is_verified.sum() > len(is_correct))
    unverified_threshold = compute_threshold(verify=False)
    threshold = compute_threshold(verify=True) if is_verified else unverified_threshold
    subject_count = truth.count_subjects(is_impostor)
    if subject_count < (min_count := compute_min_impostor_count(false_accept_rate)):
        log_warning(
            f"The images show only {subject_count} different places or people, and measuring "
            f"false_accept_rate={false_accept_rate:g} needs {min_count}. The threshold is conservative."
        )
    if not is_verified and ranked.is_verified.any():  # This threshold does not apply to verified confidences.
        ranked = labeled.search(verify=False)
        is_correct = truth.is_correct(ranked.entry_ids[:, 0])
    thresholds = np.where(ranked.is_verified, threshold, unverified_threshold)
    is_true_accept = is_correct & (ranked.confidences[:, 0] > thresholds)
    return Calibration(
        threshold=threshold,
        false_accept_rate=false_accept_rate,
        true_accept_rate=float(is_true_accept[has_positive].mean()) if has_positive.any() else None,
        size=len(store),
        measure="verified" if is_verified else get_unverified_measure(store),
        unverified_threshold=unverified_threshold if is_verified else None,
    )


def _select_impostors(truth: CalibrationGroundTruth, rate: float, *, are_entries: bool) -> np.ndarray:
    """Returns a mask of the true impostors if they suffice for the false-accept `rate`, and else of all."""
    is_impostor = (truth.count_positives(include_ambiguous=True) == 0) & ~truth.is_revisit()
    if not are_entries and truth.count_subjects(is_impostor) >= compute_min_impostor_count(rate):
        log_info(f"Calibrating on {is_impostor.sum():,} images of places or people not in the index.")
        return is_impostor
    log_info(f"Calibrating on {len(is_impostor):,} images, each with its own place or person excluded.")
    if are_entries and truth.kind != "frames":
        log_info("An index's own images are similar, so this threshold is strict. Other images are better.")
    return np.ones_like(is_impostor)
