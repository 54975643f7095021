"""Updates stored paths after an index or its source has moved to another directory or machine."""

import ntpath
import os
import posixpath
from collections import defaultdict
from pathlib import Path

import numpy as np

from keras_vlad.core.log import log_info
from keras_vlad.data.item import Item
from keras_vlad.index.storage.exclusions import Exclusions
from keras_vlad.index.storage.store import Record, Records, Store
from keras_vlad.media.file_discovery import list_images
from keras_vlad.runtime.embedder import Embedder, EmbeddingInput

PATH_OPTION_NAMES = ("track", "images")
_SAMPLE_SIZE = 5
_MIN_SAME_IMAGE_SIMILARITY = 0.995


def relocate_path(path: str, old_base: str, new_base: Path) -> str:
    """Returns the path that is located relative to `new_base` as `path` is to `old_base`."""
    flavor = posixpath if old_base.startswith("/") else ntpath
    if not flavor.isabs(path) or flavor.splitdrive(path)[0] != flavor.splitdrive(old_base)[0]:
        return path
    return os.path.normpath(new_base.joinpath(*flavor.relpath(path, old_base).split(flavor.sep)))


def relocate_record(record: Record, old_base: str, new_base: Path) -> Record:
    """Returns `record` with relocated paths, and without its obsolete device number."""
    paths: Record = {
        key: relocate_path(record[key], old_base, new_base) for key in ("path", "source") if key in record
    }
    if "path" in record and record.get("sequence") == record["path"]:
        paths["sequence"] = paths["path"]
    return {key: value for key, value in record.items() if key != "device"} | paths


def resolve_record(record: Record, store: Store) -> Record:
    """Returns `record` with its current paths, which differ if its file moved together with the index."""
    if not (move := _get_index_move(store)) or "path" not in record:
        return record
    relocated = relocate_record(record, *move)
    old_source, new_source = (Path(each.get("source") or each["path"]) for each in (record, relocated))
    has_moved = Path(relocated["path"]).exists() or (new_source.exists() and not old_source.exists())
    return relocated if has_moved else record


def apply_index_move(store: Store) -> None:
    """Stores the current paths of all entries, if the index has moved."""
    if _get_index_move(store):
        records = store.read_records()
        resolved = {entry_id: resolve_record(record, store) for entry_id, record in records.items()}
        _apply_moves(store, records, {key: new for key, new in resolved.items() if new != records[key]})
        store.update_metadata(home=str(store.directory))


def apply_source_move(store: Store, model: Embedder, source: Path) -> None:
    """Updates the paths of the entries whose directory or table has moved to `source`.

    Cameras reuse file names, so a sample is embedded to confirm that the images are the same.
    """
    records_by_source: dict[str, Records] = defaultdict(dict)
    for entry_id, record in store.read_records().items():
        records_by_source[record.get("source", str(source))][entry_id] = record
    records_by_source.pop(str(source), None)
    for old_source, records in records_by_source.items():
        if source.is_dir() and any(record["path"] == old_source for record in records.values()):
            continue  # A single image or video cannot have become a directory.
        relocated = {key: relocate_record(record, old_source, source) for key, record in records.items()}
        existing = {
            entry_id: record
            for entry_id, record in relocated.items()
            if record["path"] != records[entry_id]["path"] and Path(record["path"]).exists()
        }
        old_home = store.metadata.home or old_source
        expected_source = store.directory and relocate_path(old_source, old_home, store.directory)
        may_be_copy = Path(old_source).exists() and expected_source != str(source)
        min_count = len(records) if may_be_copy else len(records) / 2
        if len(existing) >= min_count and _match_stored_descriptors(store, model, existing):
            log_info(f"The source {old_source} has moved to {source}.")
            _apply_moves(store, records, relocated)


def _get_index_move(store: Store) -> tuple[str, Path] | None:
    """Returns the directories that `store` was saved to and opened from, if they differ."""
    home, directory = store.metadata.home, store.directory
    return (home, directory) if home and directory and home != str(directory) else None


def _apply_moves(store: Store, old_records: Records, records: Records) -> None:
    """Stores the relocated `records`, and updates their options and the store's exclusions."""
    store.update_records({key: _rebase_options(old_records[key], record) for key, record in records.items()})
    moves = {(old_records[key]["source"], new["source"]) for key, new in records.items() if "source" in new}
    if store.exclusions:
        exclusions = Exclusions.read_from(store)
        for old_source, new_source in moves:
            exclusions.add_move(old_source, new_source)
        exclusions.write_to(store)


def _rebase_options(old_record: Record, record: Record) -> Record:
    """Returns the moved `record`, with option paths that still lead to files that did not move with it."""

    def rebase_path(path: str) -> str:
        old_path, new_path = (os.path.normpath(Path(each["source"], path)) for each in (old_record, record))
        has_stayed = Path(old_path).exists() and not Path(new_path).exists()
        return os.path.relpath(old_path, record["source"]) if has_stayed else path

    def rebase_paths(options: Record) -> Record:
        return options | {name: rebase_path(options[name]) for name in PATH_OPTION_NAMES if name in options}

    rebased = {"reading": rebase_paths(record["reading"])} if "reading" in record else {}
    if "defaults" in record:
        rebased["defaults"] = {key: rebase_paths(options) for key, options in record["defaults"].items()}
    return record | rebased


def _get_model_input(record: Record) -> EmbeddingInput:
    """Returns the image of `record`, or the images of a pooled entry, whose path is their directory."""
    members = Path(record["path"]).is_dir() and list_images(record["path"], allow_empty=True)
    return [*members] if members else Item.from_record(record).photo


def _match_stored_descriptors(store: Store, model: Embedder, records: Records) -> bool:
    """Returns whether at least half of a sample of `records` embed to their stored descriptors."""
    entry_ids = list(records)[:: len(records) // _SAMPLE_SIZE + 1]
    results = model.stream_outputs([_get_model_input(records[key]) for key in entry_ids], matching=False)
    is_same = [
        bool(result.outputs) and result.outputs["descriptor"] @ descriptor > _MIN_SAME_IMAGE_SIMILARITY
        for result, descriptor in zip(results, store.descriptors.take(np.array(entry_ids)), strict=True)
    ]
    return 2 * sum(is_same) >= len(is_same)
