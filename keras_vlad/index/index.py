"""`Index`, the public interface for place and face retrieval."""

from __future__ import annotations  # `inspect.signature` would evaluate the `TYPE_CHECKING` names.

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.log import log_info
from keras_vlad.data.item import Item
from keras_vlad.index.extraction import inputs
from keras_vlad.index.extraction.extractor import EntryFeatures, get_extractor_class, log_skipped_images
from keras_vlad.index.extraction.inputs import Entries, Queries
from keras_vlad.index.search.pipeline import search_entries
from keras_vlad.index.search.results import SearchResult, build_search_results
from keras_vlad.index.search.thresholds import compute_min_impostor_count
from keras_vlad.index.storage import bundled_model
from keras_vlad.index.storage.manifest import acquire_write_lock
from keras_vlad.index.storage.metadata import Calibration
from keras_vlad.index.storage.snapshots import SnapshotManager
from keras_vlad.index.storage.store import Store
from keras_vlad.index.temporal.localizer import Follower, batch_by_sequence, expand_in_sequence_order
from keras_vlad.model_loader import open_for_inference
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo

if TYPE_CHECKING:
    from keras_vlad.faces import Detector

_MAX_GROWTH_SINCE_CALIBRATION = 1.25
_DESCRIPTOR_BATCH_SIZE = 512
_IMAGE_BATCH_SIZE = 64
_VALUES_PER_APPEND = 2**22


class Index:
    """A searchable database of descriptors and their metadata, bundled with the model that computes them.

    Changes stay in memory until `save`. All methods are thread-safe. A `photos` argument is one or a list of:
    files, directories, videos, arrays, descriptors, or results of `describe`.

    Args:
        model: A model name or file, as on the command line; or an `Encoder`, a zoo model or a classic model.
        dim: The descriptor dimension, for an index without a model.
        verify: Whether to store local features, with which searches verify their top candidates.
        detector: The YuNet face detector file, for a face model. Defaults to downloading OpenCV's.
        cropped: Whether every image is a cropped face, for a face model.
        float16: Whether to store descriptors in half precision.
        device: `"cpu"` or `"cuda"`. Applies if `model` is not loaded yet.

    Example:
        >>> index = Index(dim=2)
        >>> _ = index.add(np.eye(2), ["east", "north"])
        >>> index.search([0.1, 0.9]).matches[0].path
        'north'
    """

    def __init__(
        self,
        model: StrPath | Embedder | None = None,
        *,
        dim: int | None = None,
        verify: bool = True,
        detector: StrPath | Detector | None = None,
        cropped: bool = False,
        float16: bool = False,
        device: str = "cpu",
    ) -> None:
        if (model is None) == (dim is None) or (dim is not None and dim < 1):
            raise InputError(
                "Pass either `model` or a positive `dim`, or use `Index.open` for a saved index. "
                f"Received: model={model!r}, dim={dim}"
            )
        model = None if model is None else open_for_inference(model, device=device).to_standalone(device)
        store = Store(model.info.dim if model else dim or 0, "float16" if float16 else "float32")
        if model:
            bundled_model.set_model_metadata(store, model)
            store.update_metadata(verify=verify)
        self._model, self._model_info, self._device = model, store.metadata.info, device
        self._detector = bundled_model.select_detector(store, detector, cropped)
        self._write_model = bundled_model.snapshot_model(model) if model else None
        self._snapshots = SnapshotManager(store)
        self._has_logged_advice = False

    @classmethod
    def open(
        cls,
        folder: StrPath,
        *,
        detector: StrPath | Detector | None = None,
        cropped: bool | None = None,
        device: str = "cpu",
    ) -> Self:
        """Opens the index in `folder`. It reloads what other processes save, unless it has unsaved changes.

        `detector` and `cropped` default to the values that the index was built with.
        """
        index, store = cls(dim=1, device=device), Store.open(Path(folder))
        index._snapshots = SnapshotManager(store)
        index._detector = bundled_model.select_detector(store.copy(), detector, cropped)
        return index

    @classmethod
    def build(
        cls,
        model: StrPath | Embedder,
        photos: StrPath,
        out: StrPath,
        *,
        sets: bool | None = None,
        verify: bool | None = None,
        detector: StrPath | Detector | None = None,
        cropped: bool | None = None,
        every: float | None = None,
        track: StrPath | None = None,
        offset: float | None = None,
        layout: str | None = None,
        images: StrPath | None = None,
        float16: bool = False,
        device: str = "cpu",
        scheduler: str | None = None,
    ) -> Self:
        """Creates the index in the directory `out`, or synchronizes it with `photos`.

        `photos` is a directory, a video, or a CSV of paths with positions or people. `out` must be new, empty
        or an index of the same model. The keywords are the flags of `keras-vlad index`, and `None` keeps the
        stored value.
        """
        from keras_vlad.data.sources import require_existing_path
        from keras_vlad.index.sync.updater import IndexUpdater

        source = require_existing_path(photos)
        local_device = "cpu" if scheduler else device
        model = open_for_inference(model, device=local_device).to_standalone(local_device)
        model.info.require_image_input()
        if sets and not get_extractor_class(model.info).embeds_faces:
            raise InputError(f"{model.info.name} does not pool sets. Omit --sets, or use a GhostVLAD model.")
        read_options = {"every": every, "track": track, "offset": offset, "layout": layout, "images": images}
        with acquire_write_lock(Path(out)):
            updater = IndexUpdater(Path(out), model, source, float16=float16, device=local_device)
            updater.set_options(sets=sets, verify=verify, detector=detector, cropped=cropped)
            updater.synchronize(read_options, scheduler=scheduler, device=device)
        return cls.open(out, device=local_device)

    def __len__(self) -> int:
        return len(self.store)

    @property
    def store(self) -> Store:
        """A snapshot of the entries, which later changes do not modify."""
        return self._snapshots.get_snapshot()

    @property
    def info(self) -> ModelInfo | None:
        """The model's metadata, or `None` if the index has no model."""
        return self.store.metadata.model_info

    @property
    def model(self) -> Embedder:
        """The bundled model, loaded on first use."""
        info = self.store.metadata.info
        if self._model is None or info != self._model_info:  # Another process may have replaced the model.
            with self._snapshots.lock:
                if self._model is None or info != self._model_info:
                    self._model = bundled_model.open_bundled_model(self.store, self._device)
                    self._model_info = info
        return self._model

    @property
    def calibration(self) -> Calibration | None:
        """The match threshold set by `calibrate`, if any."""
        return self.store.metadata.calibration

    @property
    def caution(self) -> str:
        """A warning to show with search results, or an empty string."""
        if self.calibration and len(self) > _MAX_GROWTH_SINCE_CALIBRATION * self.calibration.size:
            return (
                f"The index has grown from {self.calibration.size:,} to {len(self):,} entries since its "
                "calibration, which raises the false-accept rate. Calibrate it again."
            )
        return "" if len(self) else "The index is empty. Run `keras-vlad index` to add entries."

    def describe(self, photos: Queries) -> list[EntryFeatures]:
        """Extracts descriptors and local features. `search` and `add` both accept the result."""
        return inputs.require_readable(self._extract_features(photos))

    def embed(self, photos: Queries) -> np.ndarray:
        """Returns `(n, dim)` descriptors. Inputs that are descriptors are only validated and normalized."""
        return inputs.stack_descriptors(self.describe(photos), self.store.dim)

    def add(self, photos: Queries, entries: Entries = None) -> range:
        """Adds `photos` and returns their entry IDs. `entries` has a name or an `Item` for each."""
        dim = self.store.dim
        batch, local_features = inputs.to_batch(photos, dim), []
        if isinstance(batch, np.ndarray):
            items = inputs.to_entry_list(entries, len(batch))
        else:
            features = inputs.require_readable(self._extract_features(batch, entries=entries))
            batch, local_features = inputs.stack_descriptors(features, dim), [each.local for each in features]
            items = [_make_absolute(each.item) if entries is None else each.item for each in features]
        chunk_size = _VALUES_PER_APPEND // dim + 1
        with self._snapshots.transaction() as store:
            for start in range(0, len(batch), chunk_size):
                chunk = slice(start, start + chunk_size)
                records = [{}] * len(batch[chunk]) if items is None else map(_to_record, items[chunk])
                store.add(inputs.normalize_descriptors(batch[chunk]), records, local_features[chunk])
            return range(len(store.descriptors) - len(batch), len(store.descriptors))

    def remove(self, paths: StrPath | Sequence[StrPath] = (), *, person: str | None = None) -> int:
        """Removes images, videos, directories or a person, and returns the number of removed entries.

        Searches exclude them immediately. `save` erases their names and descriptors from the index's files,
        and `build` skips them until `restore`. `add` ignores removals.
        """
        from keras_vlad.index.sync.removal import remove_entries

        with self._snapshots.transaction() as store:
            return remove_entries(store, paths, person)

    def restore(self, paths: StrPath | Sequence[StrPath] = (), *, person: str | None = None) -> None:
        """Undoes the removal of `paths` or `person`. After `save`, the next `build` indexes them again."""
        from keras_vlad.index.sync.removal import undo_removals

        with self._snapshots.transaction() as store:
            undo_removals(store, paths, person)

    def search(
        self,
        photo: Queries,
        *,
        top: int = 5,
        exclude_last: int = 0,
        exact: bool = False,
        verify: bool = True,
        every: float | None = None,
        sequence: bool | Follower | None = None,
    ) -> SearchResult:
        """Returns the best matches of one query. The keywords are those of `answers`.

        A face model pools a list or a directory into one query. Of several faces in an image, the largest and
        most central is the query; `search_all` returns a result for each.
        """
        is_set = isinstance(photo, list) and not any(isinstance(each, EntryFeatures) for each in photo)
        if is_set and get_extractor_class(self.info).embeds_faces:
            photo = cast("Queries", [photo])
        search = partial(self.search_all, top=top, exclude_last=exclude_last, exact=exact, verify=verify)
        results = search(photo, every=every, sequence=sequence)
        if len({result.query for result in results}) == 1 and all(result.face for result in results):
            return max(results, key=lambda result: result.face.prominence if result.face else 0)
        if len(results) != 1:
            raise InputError(f"`search` takes one query; use `search_all`. Received: {len(results)} queries")
        return results[0]

    def search_all(
        self,
        photos: Queries,
        *,
        top: int = 5,
        exclude_last: int = 0,
        exact: bool = False,
        verify: bool = True,
        every: float | None = None,
        sequence: bool | Follower | None = None,
    ) -> list[SearchResult]:
        """Returns the results of `answers` as a list. Raises `ImageError` if every query is unreadable."""
        search = partial(self.answers, top=top, exclude_last=exclude_last, exact=exact, verify=verify)
        results = list(search(photos, every=every, sequence=sequence))
        if results and all(result.error and not (result.matches or result.verdict) for result in results):
            raise ImageError(results[0].error)
        return results

    def answers(
        self,
        photos: Queries,
        *,
        top: int = 5,
        exclude_last: int = 0,
        exact: bool = False,
        verify: bool = True,
        every: float | None = None,
        sequence: bool | Follower | None = None,
    ) -> Iterator[SearchResult]:
        """Yields a `SearchResult` for each query, in constant memory.

        Args:
            photos: The queries. The result of an unreadable one has an `error`.
            top: The maximum number of entries in a result.
            exclude_last: The number of most recently added entries to exclude, as loop closure requires.
            exact: Whether to use exact search instead of the compressed (IVF-PQ) index.
            verify: Whether to verify the top candidates, if the index has local features.
            every: The seconds between sampled video frames. Defaults to 0.5.
            sequence: Whether the queries are one sequence, so that earlier results inform later ones. By
                default each video is a sequence, and images are independent.
        """
        if exclude_last < 0:
            raise InputError(f"`exclude_last` cannot be negative. Received: exclude_last={exclude_last}")
        if verify and not self._has_logged_advice:
            if advice := bundled_model.get_verification_advice(self.store):
                log_info(advice)
            self._has_logged_advice = bool(advice)

        def search(follower: Follower | None, batch: list[EntryFeatures], store: Store) -> list[SearchResult]:
            # `stop` is the first excluded ID, or 0 if `exclude_last` exceeds the entry count.
            stop = int(np.r_[0, store.get_entry_ids()][-exclude_last:][0]) if exclude_last else None
            descriptors = inputs.stack_descriptors(batch, store.dim)
            local_features = [query.local if verify else b"" for query in batch]
            rank_entries = follower.search_entries if follower else search_entries
            candidates = rank_entries(store, descriptors, local_features, top, stop=stop, exact=exact)
            return list(build_search_results(store, batch, candidates))

        features = self._extract_features(expand_in_sequence_order(photos) if sequence else photos, every)
        batch_size = _DESCRIPTOR_BATCH_SIZE if isinstance(photos, np.ndarray) else _IMAGE_BATCH_SIZE
        for follower, batch in batch_by_sequence(self, features, sequence, batch_size):
            yield from self._snapshots.read(partial(search, follower, batch))

    def calibrate(
        self,
        photos: Queries | None = None,
        entries: Sequence[Item] | None = None,
        *,
        false_accept_rate: float = 0.01,
        radius: float = 25.0,
        frames: int = 2,
    ) -> Calibration:
        """Fits the threshold below which the verdict is `"unknown"`. `save` stores it.

        Args:
            photos: A directory, CSV or list of representative queries. Defaults to the index's own entries,
                which are more similar to each other and so give a stricter threshold.
            entries: The position or label of each query, if `photos` is a list.
            false_accept_rate: The fraction of queries of unknown places or people that may be accepted.
            radius: The distance in meters within which a match is correct, given positions.
            frames: The frame distance within which a match is correct, given neither positions nor labels.
        """
        from keras_vlad.index.calibration.calibrator import calibrate_store, sample_unindexed_items

        compute_min_impostor_count(false_accept_rate)  # Validates the rate before the slow extraction.
        queries = None
        if isinstance(photos, str | os.PathLike):
            items = sample_unindexed_items(photos, self.store)
            queries = list(log_skipped_images(self._extract_features(items)))
        elif photos is not None:
            queries = inputs.require_readable(self._extract_features(photos, entries=entries))
        with self._snapshots.transaction() as store:
            calibration = calibrate_store(
                store, queries, false_accept_rate=false_accept_rate, radius=radius, frames=frames
            )
            store.update_metadata(calibration=calibration)
        return calibration

    def compress(self, queries: Queries | None = None) -> float:
        """Adds an IVF-PQ index, which later searches use. Scores remain exact cosine similarities.

        Returns its recall of the exact neighbors, measured on `queries` or on stored descriptors.
        """
        from keras_vlad.index.search.compression import compress_store

        with self._snapshots.transaction() as store:
            return compress_store(store, None if queries is None else self.embed(queries))

    def save(self, folder: StrPath) -> None:
        """Writes the index and its model. This is incremental where it was last opened or saved."""
        directory = Path(folder).resolve()
        with self._snapshots.lock, acquire_write_lock(directory):
            if self.store.directory not in (None, directory) and self.info and not self._write_model:
                self._write_model = bundled_model.snapshot_model(self.model)
            store = self._snapshots.save(directory)
            if self._write_model:
                bundled_model.write_model(store, directory, self._write_model)
                bundled_model.write_detector(directory, self._detector if store.metadata.detector else None)
                self._write_model = None

    def _extract_features(
        self, queries: Queries, every: float | None = None, entries: Entries = None
    ) -> Iterator[EntryFeatures]:
        store = self.store
        batch = inputs.to_batch(queries, store.dim)
        if isinstance(batch, np.ndarray):
            batch = [*map(EntryFeatures, inputs.normalize_descriptors(batch))]
        if all(isinstance(query, EntryFeatures) for query in batch):
            return iter(inputs.assign_entries(batch, entries))
        model = self.model
        extractor_class = get_extractor_class(model.info)
        extractor = extractor_class(model, self._detector, local=bool(store.metadata.verify), every=every)
        tasks = inputs.assign_entries([*extractor.create_tasks(batch)], entries)
        return chain.from_iterable(extractor.extract(tasks))


def _to_record(entry: Item | str) -> dict[str, object]:
    return entry.to_record() if isinstance(entry, Item) else {"path": str(entry)}


def _make_absolute(item: Item) -> Item:
    return replace(item, path=os.path.normpath(Path(item.path).absolute())) if item.path else item
