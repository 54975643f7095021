"""The options with which each file of an index is read, such as a video's `offset`.

A record stores its file's options as `reading`. It also stores as `defaults` the options that were given for
its parent directories, which new files inherit. Paths in both are relative to the source, to move with it.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.index.storage.relocation import PATH_OPTION_NAMES
from keras_vlad.index.storage.store import Record
from keras_vlad.index.sync.file_state import FileSignature, is_unreachable, is_within
from keras_vlad.media.video import is_video

ReadOptions = dict[str, Any]


class FileOptions:
    """Resolves the options of each file in one update.

    Explicit options take precedence over those stored for the file, possibly under a previous path. A new
    file inherits those that were last passed for one of its parent directories.

    Args:
        records: The index's records.
        source: The directory, table or file that is read.
        scope: The part of `source` that is updated.
        explicit: The options passed to this update. `None` values are ignored.
        detector_id: Identifies the face detector, if there is one.
        has_frames: Whether a video has a record for each sampled frame, as with a place model.

    Attributes:
        renamed_paths: The previous paths of the renamed videos and sets that have been resolved so far.
    """

    def __init__(
        self,
        records: Iterable[Record],
        source: Path,
        scope: Path,
        explicit: ReadOptions,
        detector_id: str | None,
        *,
        has_frames: bool,
    ) -> None:
        self.source, self.scope = source, scope
        explicit = {name: value for name, value in explicit.items() if value is not None}
        self.explicit = _convert_paths(explicit, lambda path: str(Path(path).resolve()))
        self.renamed_paths: set[str] = set()
        self._detector_id, self._has_frames = detector_id, has_frames
        self._records = {record["path"]: record for record in records if "source" in record}
        self._records_by_size: dict[int | None, list[Record]] = defaultdict(list)
        for record in self._records.values():
            self._records_by_size[record.get("size")].append(record)
        self._overwritten_paths: set[str | None] = set()
        self._resolved: dict[str | None, ReadOptions] = {}
        self._defaults = _collect_defaults(self._records.values())
        if scope.is_dir() or (scope == source and not is_video(scope)):
            self._defaults.setdefault(str(scope), {})
        for directory, defaults in self._defaults.items():
            if is_within(directory, scope):
                defaults |= self.explicit

    def get_options(self, task: ExtractionTask) -> ReadOptions:
        """Returns the options with which the file of `task` is read."""
        path = task.item.path
        if path not in self._resolved:
            record = self._find_record(task)
            stored = _make_absolute(record.get("reading", {}), record["source"]) if record else None
            self._resolved[path] = self.get_defaults(path) if stored is None else stored | self.explicit
        if path in self._overwritten_paths and path in self.renamed_paths:  # A new file has taken the name.
            return self.get_defaults(path)
        return self._resolved[path]

    def get_defaults(self, path: str | None) -> ReadOptions:
        """Returns the options of a new file at `path`."""
        inherited = self._select_defaults(str(path)).values()
        return {name: value for defaults in inherited for name, value in defaults.items()} | self.explicit

    def get_signature(self, task: ExtractionTask) -> FileSignature:
        """Returns the file signature of `task` under its options."""
        return self._make_signature(task, self.get_options(task))

    def get_origin(self, task: ExtractionTask) -> Record:
        """Returns the record fields that state the source of `task` and its options."""
        options, defaults = self.get_options(task), self._select_defaults(str(task.item.path))
        if not options and not defaults:
            return {"source": str(self.source)}
        make_relative = partial(os.path.relpath, start=self.source)
        reading = _convert_paths(options, make_relative)
        defaults = {make_relative(key): _convert_paths(defaults[key], make_relative) for key in defaults}
        return {"source": str(self.source), "reading": reading, "defaults": defaults}

    def _select_defaults(self, path: str) -> dict[str, ReadOptions]:
        """Returns the defaults that apply to `path` by directory, outermost first."""
        return {
            directory: defaults
            for directory, defaults in sorted(self._defaults.items())
            if defaults and (directory == str(self.source) or is_within(path, Path(directory)))
        }

    def _make_signature(self, task: ExtractionTask, options: ReadOptions) -> FileSignature:
        return FileSignature(task, self._detector_id and (self._detector_id, options.get("every")))

    def _find_record(self, task: ExtractionTask) -> Record | None:
        """Returns a record of the same file. Content precedes the path, since two files may swap names."""
        same_path = self._records.get(task.item.path)
        if not (task.members or is_video(task.item.path)):
            return same_path

        def make_signature(record: Record, path: str | None) -> FileSignature:
            item = replace(task.item, path=path, time=record.get("time") if self._has_frames else None)
            return self._make_signature(replace(task, item=item), record.get("reading", {}))

        def is_unmodified(record: Record) -> bool:
            if task.members:
                return record is same_path or Path(record["path"]).exists()
            return make_signature(record, record["path"]).record.get("stamp") == record.get("stamp")

        if same_path and is_unmodified(same_path):
            return same_path
        candidates = self._records_by_size.get(FileSignature(task).record.get("size", -1), [])
        for record in sorted(candidates, key=lambda record: record is not same_path):
            if make_signature(record, task.item.path).compute_content_hash() == record.get("content"):
                if record is same_path:
                    return record
                if not is_unmodified(record) and not is_unreachable(record):
                    self.renamed_paths.add(record["path"])
                    return record
        self._overwritten_paths.add(task.item.path)
        return same_path


def _convert_paths(options: ReadOptions, convert: Callable[[str], str]) -> ReadOptions:
    return {name: convert(value) if name in PATH_OPTION_NAMES else value for name, value in options.items()}


def _make_absolute(options: ReadOptions, source: str) -> ReadOptions:
    return _convert_paths(options, lambda path: os.path.normpath(Path(source, path)))


def _collect_defaults(records: Iterable[Record]) -> dict[str, ReadOptions]:
    """Returns the options that were passed for each directory or table, by its absolute path."""
    stored: dict[tuple[str, str], ReadOptions] = {}
    shared: dict[tuple[str, str], ReadOptions] = {}
    for record in records:
        source = record["source"]
        if "defaults" in record:
            stored |= {(source, directory): options for directory, options in record["defaults"].items()}
        elif source != record["path"]:
            # Without stored defaults, use the options that all files of the source share.
            options = record.get("reading", {})
            previous = shared.setdefault((source, "."), options)
            shared[source, "."] = dict(options.items() & previous.items())
    return {
        os.path.normpath(Path(source, directory)): _make_absolute(options, source)
        for (source, directory), options in (shared | stored).items()
        if options
    }
