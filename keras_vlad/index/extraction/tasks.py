"""The unit of feature extraction: one image, frame or video, or one set of faces."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from keras_vlad.data.item import Item
from keras_vlad.runtime.embedder import EmbeddingInput


@dataclass(frozen=True, slots=True)
class ExtractionTask:
    """An `item` and its `model_input`. For a set that is read from files, `members` are their items."""

    item: Item
    model_input: EmbeddingInput
    members: tuple[Item, ...] = ()

    @classmethod
    def from_set(cls, item: Item, members: Sequence[Item]) -> Self:
        """Creates a task that pools `members` into one entry for `item`."""
        return cls(item, [member.photo for member in members], tuple(members))

    def get_relative_name(self, root: Path) -> str:
        """Returns the item's path relative to `root`, with the timestamp of a video frame."""
        name = Path(os.path.relpath(str(self.item.path), root)).as_posix()
        return name if self.item.time is None else f"{name}#t={self.item.time:.3f}"


def group_into_tasks(items: Sequence[Item], root: Path, *, sets: bool) -> list[ExtractionTask]:
    """Returns a task per item, sorted by path. With `sets`, each person is one task at `root/NAME`."""
    tasks = [ExtractionTask(item, item.photo) for item in items if not (sets and item.person)]
    people: dict[str, list[Item]] = {}
    for item in items:
        if sets and item.person:
            people.setdefault(item.person, []).append(item)
    for name, members in people.items():
        tasks.append(ExtractionTask.from_set(Item(f"{root}{os.sep}{name}", person=name), members))
    return sorted(tasks, key=lambda task: str(task.item.path))
