"""Synchronizes an index on disk with a directory or a table of images."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.disk_space import check_free_space, format_size
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.data.tabular.header import TABLE_SUFFIXES
from keras_vlad.faces import Detector
from keras_vlad.index.calibration.calibrator import disable_verification_if_harmful
from keras_vlad.index.extraction.dispatch import extract_all
from keras_vlad.index.extraction.extractor import get_extractor_class
from keras_vlad.index.storage import bundled_model, migrations, relocation
from keras_vlad.index.storage.manifest import IndexManifest
from keras_vlad.index.storage.store import Store
from keras_vlad.index.sync.diff import IndexDiff, build_record, compute_diff
from keras_vlad.index.sync.exclusion_filter import filter_excluded
from keras_vlad.index.sync.file_options import FileOptions, ReadOptions
from keras_vlad.index.sync.file_state import is_within
from keras_vlad.index.sync.source_reader import read_tasks
from keras_vlad.runtime.embedder import Embedder

_COMMIT_INTERVAL_SECONDS = 2.0
_TYPICAL_RECORD_BYTES = 400
_TYPICAL_LOCAL_FEATURE_BYTES = 24_000


class IndexUpdater:
    """One update of the index in `directory`, whose write lock the caller must hold, from images at `path`.

    `model` is a result of `Embedder.to_standalone`, so that it can be bundled and sent to Dask workers.
    """

    def __init__(self, directory: Path, model: Embedder, path: Path, *, float16: bool, device: str) -> None:
        manifest = IndexManifest.read(directory)
        if manifest and manifest.files:
            store = Store.open(directory)
            if float16 and store.descriptors.dtype != np.float16:
                log_warning(f"{directory} stays in float32: --float16 applies only to a new index.")
            model = bundled_model.select_update_model(store, directory, model, device)
        else:
            store = Store(model.info.dim, "float16" if float16 else "float32")
            bundled_model.set_model_metadata(store, model)
        relocation.apply_source_move(store, model, path.resolve())
        relocation.apply_index_move(store)
        self._directory, self._store, self._path = directory, store, path
        self._records = store.read_records()
        self._extractor = get_extractor_class(model.info)(model)

    def set_options(
        self,
        *,
        sets: bool | None,
        verify: bool | None,
        detector: StrPath | Detector | None,
        cropped: bool | None,
    ) -> None:
        """Sets the options that apply to the whole index. `None` keeps the stored value."""
        store, extractor = self._store, self._extractor
        if store.metadata.sets is None:
            is_pooled = extractor.embeds_faces and migrations.infer_sets(self._records.values())
            store.update_metadata(sets=is_pooled)
        if sets not in (None, store.metadata.sets):
            if store.metadata.calibration:
                log_warning(f"`sets` changed to {sets}, so the index has to be calibrated again.")
            store.update_metadata(sets=sets, calibration=None)
        verify = store.metadata.verify is not False if verify is None else verify
        store.update_metadata(verify=verify)
        if not verify:
            store.clear_local_features()
        detector = bundled_model.select_detector(store, detector, cropped)
        has_local_features = bool(verify and extractor.model.info.local)
        self._extractor = replace(extractor, detector=detector, local=has_local_features)

    def synchronize(self, read_options: ReadOptions, *, scheduler: str | None, device: str) -> None:
        """Adds, updates and drops entries to match the source, and saves the index."""
        directory, store, extractor = self._directory, self._store, self._extractor
        records, embeds_faces = self._records.values(), extractor.embeds_faces
        source, scope = self._resolve_source()
        detector_id = store.metadata.detector if extractor.detector else None
        options = FileOptions(records, source, scope, read_options, detector_id, has_frames=not embeds_faces)
        tasks = read_tasks(
            options, people=embeds_faces, sets=bool(store.metadata.sets), allow_empty=bool(records)
        )
        tasks = filter_excluded(store, records, tasks, options)
        entry_ids = store.get_entry_ids()
        lacks_local_features = extractor.local & (store.local_features.get_sizes(entry_ids) == 0)
        diff = compute_diff(self._records, set(entry_ids[lacks_local_features].tolist()), tasks, options)
        self._report_diff(diff, source)

        is_new = store.last_commit is None
        deleted_paths = diff.stale_ids.keys() - {task.item.path for task, _ in diff.new_tasks}
        store.update_records(diff.updated_records)
        store.drop(entry_id for path in deleted_paths for entry_id in diff.stale_ids[path])
        store.commit(directory)
        if is_new:
            bundled_model.write_model(store, directory, extractor.model.write_to)
        bundled_model.write_detector(directory, extractor.detector)
        if diff.new_tasks:
            self._add_entries(diff, options, scheduler, device)
            bundled_model.write_detector(directory, extractor.detector)  # The default one is fetched lazily.
            if extractor.local:
                disable_verification_if_harmful(store)
        store.save(directory)
        if diff.new_tasks and not len(store):
            raise InputError(f"None of the images in {self._path} could be read.")

    def _resolve_source(self) -> tuple[Path, Path]:
        """Returns the source to read, and the scope: the part of it to update.

        A path inside an indexed source is read as part of that source, so that its labels stay the same.
        """
        sources = {record["source"] for record in self._records.values() if "source" in record}
        for scope in (Path(os.path.normpath(self._path.absolute())), self._path.resolve()):
            for source in map(Path, sorted(sources, key=len)):
                if is_within(str(scope), source) and scope.suffix.lower() not in TABLE_SUFFIXES:
                    return source, scope
        return self._path.resolve(), self._path.resolve()

    def _report_diff(self, diff: IndexDiff, source: Path) -> None:
        """Checks the free disk space, and logs the planned changes."""
        local_bytes = _TYPICAL_LOCAL_FEATURE_BYTES if self._extractor.local else 0
        size = len(diff.new_tasks) * (self._store.descriptors.row_bytes + _TYPICAL_RECORD_BYTES + local_bytes)
        check_free_space(self._directory, size, "Free disk space, use --float16, or reduce the dimension.")
        log_info(
            f"{len(diff.new_tasks):,} to add, about {format_size(size)} excluding the model; "
            f"{diff.unchanged_count:,} unchanged; {diff.updated_count:,} updated without embedding; "
            f"{sum(map(len, diff.stale_ids.values())):,} changed or deleted."
        )
        if advice := bundled_model.get_verification_advice(self._store):
            log_info(advice)
        if diff.out_of_scope_count:
            log_info(f"Kept {diff.out_of_scope_count:,} entries from outside {source}.")
        if diff.unreachable_count:
            log_warning(
                f"Kept {diff.unreachable_count:,} entries with unreachable files. Is a disk unmounted?"
            )

    def _add_entries(self, diff: IndexDiff, options: FileOptions, scheduler: str | None, device: str) -> None:
        """Embeds the new tasks. A modified file's entries are dropped and added in the same commit."""
        store, extractor = self._store, self._extractor
        if extractor.detector:
            extractor = replace(extractor, get_enrolled_descriptors=self._create_enrollment_lookup(diff))
        # A face model samples videos itself, so it runs once for each sampling interval, `every`.
        groups = defaultdict(list)
        for task, signature in diff.new_tasks:
            every = options.get_options(task).get("every") if extractor.embeds_faces else None
            groups[every].append((task, signature))
        replaced_ids: list[int] = []
        last_commit_time = -math.inf
        for every, group in groups.items():
            tasks = [task for task, _ in group]
            with closing(extract_all(replace(extractor, every=every), tasks, scheduler, device)) as results:
                for (task, signature), result in zip(group, results, strict=True):
                    replaced_ids += diff.stale_ids.pop(str(task.item.path), [])
                    for features in result:
                        if features.descriptor is not None:
                            record = build_record(features.item, signature, options.get_origin(task))
                            store.add(features.descriptor[None], [record], [features.local])
                    if time.monotonic() - last_commit_time > _COMMIT_INTERVAL_SECONDS:
                        store.drop(replaced_ids)
                        store.commit(self._directory)
                        replaced_ids, last_commit_time = [], time.monotonic()
        store.drop(replaced_ids)

    def _create_enrollment_lookup(self, diff: IndexDiff) -> Callable[[str], np.ndarray]:
        """Returns a lookup of a person's stored descriptors, which identify their face in a group image."""
        ids = defaultdict(list)
        for entry_id, record in self._store.read_records().items():
            if record.get("path") not in diff.stale_ids:
                ids[record.get("person")].append(entry_id)
        return lambda person: self._store.descriptors.take(np.array(ids[person], int)).astype(np.float32)
