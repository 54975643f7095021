"""Excludes removed people and files from an update."""

from collections import defaultdict
from collections.abc import Collection
from itertools import groupby

from keras_vlad.core.log import log_info
from keras_vlad.data.item import Item
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.index.storage.exclusions import Exclusions, Removal, list_ancestors
from keras_vlad.index.storage.store import Record, Store
from keras_vlad.index.sync.file_options import FileOptions
from keras_vlad.index.sync.file_state import compute_file_digest


def filter_excluded(
    store: Store, records: Collection[Record], tasks: list[ExtractionTask], options: FileOptions
) -> list[ExtractionTask]:
    """Returns `tasks`, which are sorted by path, without the people and files in `store.exclusions`.

    A file that is among the store's `records`, as after `Index.add`, is kept. If the files of a removed
    person appear under a new name, that name is added to the exclusions.
    """
    if not store.exclusions:
        return tasks
    matcher = _RemovalMatcher(Exclusions.read_from(store), records, options)
    included: list[ExtractionTask] = []
    for _, group in groupby(tasks, lambda task: (task.item.path, task.item.person)):
        included += matcher.filter_file(list(group))
    if renamed_people := matcher.add_renamed_people():
        matcher.exclusions.write_to(store)
        included = [task for task in included if task.item.person not in renamed_people]
    if file_count := len(_get_path_person_pairs(tasks) - _get_path_person_pairs(included)):
        log_info(
            f"Excluded {file_count:,} removed file{'s' * (file_count > 1)}. To index them again, run "
            "`keras-vlad remove INDEX --undo` with their paths or --person NAME."
        )
    return included


def _get_path_person_pairs(tasks: list[ExtractionTask]) -> set[tuple[str | None, str | None]]:
    return {(item.path, item.person) for task in tasks for item in task.members or (task.item,)}


class _RemovalMatcher:
    """Matches tasks with removals. Only files that the index does not hold are read and hashed."""

    def __init__(self, exclusions: Exclusions, records: Collection[Record], options: FileOptions) -> None:
        self.exclusions, self._options = exclusions, options
        self._targets = exclusions.get_targets()
        self._removal_by_hash = {content: each for each in exclusions.removals for content in each.contents}
        # For a removed person and a name in the source, the digests of the files that they share.
        self._shared_digests: dict[tuple[Removal, str], set[str]] = defaultdict(set)
        self._stored = {
            key: {record.get(key) for record in records} for key in ("path", "person", "stamp", "content")
        }
        self._stored_files = {(record.get("path"), record.get("person")) for record in records}
        self._paths_from_add = {record.get("path") for record in records if "source" not in record}

    def filter_file(self, tasks: list[ExtractionTask]) -> list[ExtractionTask]:
        """Filters the `tasks` of one path: a video's frames, a person's faces in a file, or one set."""
        task, item = tasks[0], tasks[0].item
        if self._is_removed(item):
            is_stored = (item.path, item.person) in self._stored_files or item.path in self._paths_from_add
            return tasks if is_stored else []
        if not task.members and item.path in self._stored["path"]:
            return tasks
        signature = self._options.get_signature(task)
        if not signature.record:  # No file is reachable.
            return tasks
        if task.members and signature.record["stamp"] in self._stored["stamp"]:
            return tasks
        content = signature.compute_content_hash()
        if content in self._stored["content"]:  # A stored file, renamed or copied.
            return tasks
        if self._match_content(item, content):
            return []
        members = [
            member
            for member in task.members or (item,)
            if not (self._is_removed(member) or self._match_content(member, compute_file_digest(member.path)))
        ]
        if not members:
            return []
        return [ExtractionTask.from_set(item, members)] if task.members else tasks

    def add_renamed_people(self) -> set[str]:
        """Excludes and returns each new name that has at least half of the files of a removed person."""
        names = set()
        for (removal, name), digests in self._shared_digests.items():
            if 2 * len(digests) >= len(removal.contents) and name not in self._stored["person"]:
                removal.targets.append(self.exclusions.hash_person(name))
                names.add(name)
        return names

    def _is_removed(self, item: Item) -> bool:
        if item.person and self.exclusions.hash_person(item.person) in self._targets:
            return True
        path_hashes = map(self.exclusions.hash_path, list_ancestors(str(item.path)))
        return any(map(self._targets.intersection, path_hashes))

    def _match_content(self, item: Item, digest: str) -> bool:
        """Returns whether `digest` is that of a removed file, and notes it for `add_renamed_people`."""
        removal = self._removal_by_hash.get(self.exclusions.hash_content(digest))
        if removal and removal.is_person and item.person:
            self._shared_digests[removal, item.person].add(digest)
        return removal is not None
