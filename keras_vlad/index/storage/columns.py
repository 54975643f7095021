"""Append-only, memory-mapped columns of numeric rows and of byte strings."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from keras_vlad.core.errors import InputError

REPAIR_ADVICE = "Copy the index again, or build a new one."
_BLOCK_BYTES = 2**26


class Column:
    """Rows of one dtype and shape. Saved rows are memory-mapped, and newer ones are buffered in memory.

    Rows never move, so appending copies no existing row, and a `copy.copy` is a stable snapshot.

    Attributes:
        file: The file that the leading rows are mapped from, if any.
    """

    def __init__(self, dtype: str, shape: tuple[int, ...] = ()) -> None:
        self.dtype, self.shape = np.dtype(dtype).newbyteorder("<"), shape
        self.row_bytes = self.dtype.itemsize * int(np.prod(shape))
        self.file: Path | None = None
        self._blocks: tuple[np.ndarray, ...] = ()
        self._buffer = np.empty((0, *shape), self.dtype)  # The last in-memory block is a prefix of it.

    def __len__(self) -> int:
        return sum(map(len, self._blocks))

    def append(self, rows: np.ndarray) -> None:
        """Appends `rows` in memory."""
        if not len(rows):
            return
        if not len(self._buffer) or len(self._blocks[-1]) + len(rows) > len(self._buffer):
            self._buffer = np.empty((max(len(rows), _BLOCK_BYTES // self.row_bytes), *self.shape), self.dtype)
            self._blocks += (self._buffer[:0],)
        start = len(self._blocks[-1])
        self._buffer[start : start + len(rows)] = rows
        self._blocks = (*self._blocks[:-1], self._buffer[: start + len(rows)])

    def iter_blocks(
        self, start: int = 0, stop: int | None = None, *, small: bool = False
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yields `(first_index, view)` for rows `start` to `stop`. `small` caps a view at 16 MiB."""
        stop, offset = len(self) if stop is None else stop, 0
        for block in self._blocks:
            low, high = max(start - offset, 0), min(stop - offset, len(block))
            step = max(1, _BLOCK_BYTES // 4 // self.row_bytes if small else len(block))
            for first in range(low, high, step):
                yield offset + first, block[first : min(first + step, high)]
            offset += len(block)

    def read(self) -> np.ndarray:
        """Returns a copy of all rows."""
        return np.concatenate([self._buffer[:0], *self._blocks])

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Returns a copy of the rows at `indices`. An index that is out of range gives zeros."""
        if len(self._blocks) == 1 and indices.min(initial=0) >= 0 and indices.max(initial=0) < len(self):
            return self._blocks[0][indices]
        result = np.zeros((*indices.shape, *self.shape), self.dtype)
        for first, block in self.iter_blocks():
            inside = (indices >= first) & (indices < first + len(block))
            result[inside] = block[indices[inside] - first]
        return result

    def write(self, path: Path) -> None:
        """Writes all rows to `path` and syncs it. The column's own file is only appended to."""
        start = len(self._blocks[0]) if path == self.file and path.exists() else 0
        if start == len(self) and path.stat().st_size == start * self.row_bytes:
            return
        with path.open("r+b" if start else "wb") as file:
            file.seek(start * self.row_bytes)
            for _, block in self.iter_blocks(start):
                file.write(block.data)
            with suppress(PermissionError):  # Windows cannot truncate a mapped file.
                file.truncate()  # A killed writer may have left trailing data.
            file.flush()
            os.fsync(file.fileno())

    def map_file(self, path: Path, length: int) -> None:
        """Replaces the rows with a memory map of the first `length` rows of `path`, at least one."""
        if not path.is_file() or path.stat().st_size < length * self.row_bytes:
            raise InputError(f"{path} is missing or truncated. {REPAIR_ADVICE}")
        self._blocks = (np.asarray(np.memmap(path, self.dtype, "r", shape=(length, *self.shape))),)
        self.file, self._buffer = path, np.empty((0, *self.shape), self.dtype)

    def erase(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Overwrites the given row ranges with zeros in the column's file."""
        if self.file:
            with self.file.open("r+b") as file:
                for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                    file.seek(start * self.row_bytes)
                    file.write(bytes(max(stop - start, 0) * self.row_bytes))
                file.flush()
                os.fsync(file.fileno())


class BlobColumn:
    """A byte string for each row, concatenated in `content`.

    `ends` holds the end offsets, so a search reads only the rows that it needs. Later rows are empty.
    """

    def __init__(self, content: Column, ends: Column) -> None:
        self._content, self._ends = content, ends

    def append(self, first_index: int, blobs: Sequence[bytes]) -> None:
        """Sets the rows from `first_index` on, which must follow all rows that are already set."""
        if any(blobs):
            lengths = np.r_[np.zeros(first_index - len(self._ends), int), [*map(len, blobs)]]
            self._ends.append(len(self._content) + lengths.cumsum())
            self._content.append(np.frombuffer(b"".join(blobs), np.uint8))

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        """Returns the byte counts of the rows at `indices`."""
        starts, stops = self._get_spans(indices)
        return stops - starts

    def take(self, indices: np.ndarray) -> list[bytes]:
        """Returns the bytes of the rows at `indices`. Index -1 is empty."""
        starts, stops = self._get_spans(indices)
        blobs = [b""] * len(indices)
        for first, block in self._content.iter_blocks():  # No row spans two blocks.
            inside = np.flatnonzero((starts >= first) & (stops <= first + len(block)))
            content = block.data
            spans = zip((starts[inside] - first).tolist(), (stops[inside] - first).tolist(), strict=True)
            for position, (start, stop) in zip(inside.tolist(), spans, strict=True):
                blobs[position] = content[start:stop].tobytes()
        return blobs

    def erase(self, indices: np.ndarray) -> None:
        """Overwrites the rows at `indices` with zeros in the file."""
        self._content.erase(*self._get_spans(indices))

    def _get_spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self._ends.take(indices - 1)
        return starts, np.maximum(starts, self._ends.take(indices))
