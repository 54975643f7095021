"""Computes the difference between an index and its source."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from keras_vlad.data.item import Item
from keras_vlad.index.extraction.extractor import merge_face_fields
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.index.storage.migrations import is_format_1_record
from keras_vlad.index.storage.store import Record, Records
from keras_vlad.index.sync.file_options import FileOptions
from keras_vlad.index.sync.file_state import FileSignature, is_unreachable, is_within

EntryMatcher = Callable[[ExtractionTask, FileSignature], list[int]]
"""Returns the IDs of the entries whose descriptors are valid for a task. Each ID is returned once."""


@dataclass
class IndexDiff:
    """The changes that synchronize an index with its source.

    Args:
        new_tasks: The tasks to embed.
        updated_records: New records for entries whose descriptors remain valid, as after a rename.
        stale_ids: By path, the entries whose files were modified, deleted or dropped from their table.
        unchanged_count: Entries that are up to date.
        updated_count: Entries that keep their descriptors but get another path, position or label.
        out_of_scope_count: Entries from other sources.
        unreachable_count: Entries that are kept although their files are unreachable.
    """

    new_tasks: list[tuple[ExtractionTask, FileSignature]] = field(default_factory=list)
    updated_records: Records = field(default_factory=dict)
    stale_ids: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    unchanged_count: int = 0
    updated_count: int = 0
    out_of_scope_count: int = 0
    unreachable_count: int = 0


def compute_diff(
    records: Records, incomplete_ids: set[int], tasks: list[ExtractionTask], options: FileOptions
) -> IndexDiff:
    """Matches `records` with the source's `tasks`. `incomplete_ids` lack local features, so never match."""
    unmatched, skipped_paths = _select_in_scope(records, tasks, options)
    diff = IndexDiff(out_of_scope_count=len(records) - len(unmatched))
    diff.new_tasks = [
        (task, options.get_signature(task)) for task in tasks if task.item.path not in skipped_paths
    ]
    # Paths are matched first, so that only the remaining files have to be read and hashed.
    for create_matcher in (_create_path_matcher, _create_content_matcher):
        reusable = {key: record for key, record in unmatched.items() if key not in incomplete_ids}
        match_entries = create_matcher(reusable)
        pending_tasks, diff.new_tasks = diff.new_tasks, []
        for task, signature in pending_tasks:
            if not (entry_ids := match_entries(task, signature)):
                diff.new_tasks.append((task, signature))
            for entry_id in entry_ids:
                stored_record = unmatched.pop(entry_id)
                stored_item = Item.from_record(stored_record)
                item = merge_face_fields(task.item, stored_item)
                diff.unchanged_count += item == stored_item
                diff.updated_count += item != stored_item
                record = build_record(item, signature, options.get_origin(task), stored_record.get("content"))
                if record != stored_record:
                    diff.updated_records[entry_id] = record
    for entry_id, record in unmatched.items():
        if is_unreachable(record):
            diff.unreachable_count += 1
        else:
            diff.stale_ids[record["path"]].append(entry_id)
    return diff


def build_record(item: Item, signature: FileSignature, origin: Record, content: str | None = None) -> Record:
    """Returns the record of an entry: its item's fields, its source, and its file signature."""
    content = content or signature.compute_content_hash()
    return item.to_record() | origin | signature.record | {"content": content}


def _select_in_scope(
    records: Records, tasks: list[ExtractionTask], options: FileOptions
) -> tuple[Records, set[str]]:
    """Returns the records in the update's scope, and the paths that belong to a table outside it."""
    source, scope = options.source, options.scope
    paths = {task.item.path for task in tasks} | options.renamed_paths
    # A single image or video is its own source, and is not a table.
    sources = {
        each["source"] for each in records.values() if each.get("source") not in (None, each.get("path"))
    }
    tables = {
        name for name in sources if scope.is_dir() and Path(name).parent != source and Path(name).is_file()
    }
    selected, skipped_paths = {}, set()
    for entry_id, record in records.items():
        path = record.get("path", "")
        if record.get("source") in tables and Path(path).is_file():
            skipped_paths.add(path)
        elif record.get("source") == str(scope) or path in paths or is_within(path, scope):
            selected[entry_id] = record
    return selected, skipped_paths


def _create_path_matcher(records: Records) -> EntryMatcher:
    """Matches files with an unchanged path and signature."""
    groups = _group_ids(records, "path", "stamp")
    format_1_ids = {each["path"]: entry_id for entry_id, each in records.items() if is_format_1_record(each)}

    def match_entries(task: ExtractionTask, signature: FileSignature) -> list[int]:
        entry_id = format_1_ids.pop(task.item.path, None)
        if entry_id is not None and signature.matches_format_1_record(records[entry_id], task):
            return [entry_id]
        return groups.pop((task.item.path, signature.record.get("stamp", "")), [])

    return match_entries


def _create_content_matcher(records: Records) -> EntryMatcher:
    """Matches files that were renamed, or copied without their modification time."""
    sizes = {record.get("size", -1) for record in records.values()}
    groups_by_content = defaultdict(list)
    for (content, _), entry_ids in _group_ids(records, "content", "path").items():
        groups_by_content[content or None].append(entry_ids)

    def match_entries(task: ExtractionTask, signature: FileSignature) -> list[int]:
        groups = signature.record.get("size") in sizes and groups_by_content[signature.compute_content_hash()]
        return groups.pop() if groups else []

    return match_entries


def _group_ids(records: Records, *keys: str) -> dict[tuple, list[int]]:
    groups = defaultdict(list)
    for entry_id, record in records.items():
        groups[tuple(record.get(key) for key in keys)].append(entry_id)
    return groups
