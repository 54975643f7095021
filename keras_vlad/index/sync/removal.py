"""Removes entries by path or person, and undoes such removals."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.index.storage.exclusions import Exclusions, list_ancestors, normalize_name
from keras_vlad.index.storage.store import Record, Store
from keras_vlad.index.sync.file_state import compute_file_digest
from keras_vlad.media.file_discovery import list_images


def remove_entries(store: Store, paths: StrPath | Iterable[StrPath], person: str | None) -> int:
    """Drops the entries of `paths` and `person`, excludes them from updates, and returns their count.

    Repeating a removal is not an error, so that an interrupted one can be retried.

    Raises:
        InputError: A path or `person` is neither in the index nor removed from it, as with a misspelled name.
    """
    spellings_by_path = _get_spellings_by_path(paths, person)
    all_spellings = set().union(*spellings_by_path.values())
    name = person and normalize_name(person)
    records_by_path: dict[str, list[Record]] = defaultdict(list)
    person_records, entry_ids = [], []
    # Dropped entries are included: one that still has a record was left by an interrupted removal.
    for entry_id, record in enumerate(store.iter_records(np.arange(len(store.descriptors)))):
        ancestors = list_ancestors(normalize_name(record.get("path", ""))) if all_spellings else []
        for spelling in (matches := all_spellings.intersection(ancestors)):
            records_by_path[spelling].append(record)
        if is_person := bool(name) and normalize_name(record.get("person", "")) == name:
            person_records.append(record)
        if matches or is_person:
            entry_ids.append(entry_id)

    exclusions = Exclusions.read_from(store)
    targets = exclusions.get_targets()
    if person and not person_records and exclusions.hash_person(person) not in targets:
        raise InputError(f"No person in the index is named {person!r}, so nothing was removed.")
    for path, spellings in spellings_by_path.items():
        if spellings.isdisjoint(records_by_path) and not _find_removed_ancestor(exclusions, spellings):
            advice = " With --sets, remove the person, or delete the image and index again."
            raise InputError(
                f"{path} is not in the index, so nothing was removed.{advice if store.metadata.sets else ''}"
            )

    if person:
        contents = _hash_contents(exclusions, person_records)
        exclusions.add_removal([exclusions.hash_person(person)], contents, is_person=True)
    for path, records in records_by_path.items():
        # The path of a pooled entry stands for its person, and need not exist.
        pooled_person = store.metadata.sets and records[0]["path"] == path and records[0].get("person")
        names = [exclusions.hash_person(pooled_person)] if pooled_person else []
        contents = _hash_contents(exclusions, records)
        exclusions.add_removal([exclusions.hash_path(path)[0], *names], contents, is_person=bool(names))
    exclusions.write_to(store)
    previous_count = len(store)
    store.drop(entry_ids)
    return previous_count - len(store)


def undo_removals(store: Store, paths: StrPath | Iterable[StrPath], person: str | None) -> None:
    """Lets updates add `paths` and `person` again. A directory includes the paths removed below it.

    Raises:
        InputError: A path or `person` was not removed, or a path is in a directory that stays removed.
    """
    spellings_by_path = _get_spellings_by_path(paths, person)
    exclusions = Exclusions.read_from(store)
    targets, contents = set(), set()
    if person:
        targets.add(exclusions.hash_person(person))
        if targets.isdisjoint(exclusions.get_targets()):
            raise InputError(f"No removed person is named {person!r}, so nothing was restored.")
    known_hashes = exclusions.get_targets().union(
        *(removal.contents for removal in exclusions.removals if not removal.is_person)
    )
    for path, spellings in spellings_by_path.items():
        files = _list_files(path)
        descendants = {
            f"{spelling}{os.sep}{ancestor}"
            for file in files
            for ancestor in list_ancestors(os.path.relpath(file, path))
            for spelling in spellings
        }
        path_hashes = {value for each in spellings | descendants for value in exclusions.hash_path(each)}
        content_hashes = set(_hash_files(exclusions, files))
        if known_hashes.isdisjoint(path_hashes | content_hashes):
            raise InputError(
                f"{path} was not removed by its path, so nothing was restored. "
                "To restore a removed person or directory, name that."
            )
        targets |= path_hashes
        contents |= content_hashes

    exclusions.removals = [removal for removal in exclusions.removals if targets.isdisjoint(removal.targets)]
    for path, spellings in spellings_by_path.items():
        if directory := _find_removed_ancestor(exclusions, spellings):
            raise InputError(f"{path} is in the removed directory {directory}. Restore that directory.")
    for removal in [each for each in exclusions.removals if not each.is_person and each.contents]:
        removal.contents = [content for content in removal.contents if content not in contents]
        if not removal.contents:  # All its files were renamed, and are restored under their new paths.
            exclusions.removals.remove(removal)
    exclusions.write_to(store)


def _get_spellings_by_path(paths: StrPath | Iterable[StrPath], person: str | None) -> dict[str, set[str]]:
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    spellings_by_path = {os.fspath(path): set(map(normalize_name, _list_spellings(path))) for path in paths}
    if not spellings_by_path and not person:
        raise InputError("Pass `paths` (images, videos or directories) or `person`.")
    return spellings_by_path


def _list_spellings(path: StrPath) -> set[str]:
    """Returns `path` as given, which may be a user-defined entry name, and its absolute forms."""
    if not os.fspath(path):
        raise InputError("`paths` must not contain an empty path.")
    absolute = Path(os.path.normpath(Path(path).absolute()))
    resolved_paths = absolute.resolve(), absolute.parent.resolve() / absolute.name
    return {os.fspath(path), str(absolute), *map(str, resolved_paths)}


def _find_removed_ancestor(exclusions: Exclusions, spellings: set[str]) -> str | None:
    """Returns the removed path that equals or contains one of `spellings`, if there is one."""
    targets = exclusions.get_targets()
    ancestors = (ancestor for spelling in sorted(spellings) for ancestor in list_ancestors(spelling))
    return next((path for path in ancestors if targets.intersection(exclusions.hash_path(path))), None)


def _hash_contents(exclusions: Exclusions, records: list[Record]) -> Iterator[str]:
    """Yields a hash for each file of `records`: from its bytes or, if it is gone, from its first record."""
    ordered_records = sorted(records, key=lambda record: record.get("time", 0), reverse=True)
    for path, record in {record.get("path", ""): record for record in ordered_records}.items():
        hashes = list(_hash_files(exclusions, _list_files(path))) if Path(path).is_absolute() else []
        if not hashes and record.get("content"):
            hashes = [exclusions.hash_content(record["content"])]
        yield from hashes


def _hash_files(exclusions: Exclusions, files: list[Path]) -> Iterator[str]:
    return map(exclusions.hash_content, filter(None, map(compute_file_digest, files)))


def _list_files(path: str) -> list[Path]:
    with suppress(InputError):  # An unreadable directory must not prevent a removal.
        return list_images(path, videos=True, allow_empty=True) if Path(path).is_dir() else [Path(path)]
    return []
