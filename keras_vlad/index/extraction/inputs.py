"""Validates and normalizes the inputs of `Index`: images, sets, descriptors and extracted features."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.data.item import Item
from keras_vlad.index.extraction.extractor import EntryFeatures
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.media.image_loading import ImageInput

Query = ImageInput | Item | EntryFeatures | Sequence[float]
"""One image, directory, video, descriptor, or result of `Index.describe`."""

Queries = Query | Sequence[Query | Sequence[Query]]
"""One query or several. For a face model, a nested list is one set."""

Entries = Item | str | Sequence[Item | str] | None
"""The metadata of each added image. A string is its name."""


def to_batch(inputs: Any, dim: int) -> np.ndarray | list[Any]:
    """Returns `(n, dim)` descriptors, or a list of other inputs. A 2D integer array is a grayscale image."""
    if isinstance(inputs, list | tuple):
        if not inputs:
            return np.empty((0, dim), np.float32)
        if not (isinstance(inputs[0], int | float | np.number) or getattr(inputs[0], "ndim", 0) == 1):
            return list(inputs)
        inputs = np.asarray(inputs, np.float32)
    if not isinstance(inputs, np.ndarray):
        return [inputs]
    if inputs.ndim == 3 or (inputs.ndim == 2 and inputs.dtype.kind != "f"):
        return [inputs]
    if inputs.ndim == 4:
        return list(inputs)
    if inputs.shape[-1:] != (dim,):
        raise InputError(f"Expected vectors of {dim} values. Received: shape={inputs.shape}")
    return inputs.reshape(-1, dim)


def to_entry_list(entries: Entries, count: int) -> Sequence[Item | str] | None:
    """Returns `entries` as a sequence, and checks that its length is `count`."""
    entries = [entries] if isinstance(entries, Item | str) else entries
    if entries is not None and len(entries) != count:
        raise InputError(f"Expected one entry for each of {count} inputs. Received: {len(entries)} entries")
    return entries


def assign_entries[T: (ExtractionTask, EntryFeatures)](values: list[T], entries: Entries) -> list[T]:
    """Returns `values` with their items replaced by `entries`, if given."""
    if (entry_list := to_entry_list(entries, len(values))) is None:
        return values
    items = (entry if isinstance(entry, Item) else Item(str(entry)) for entry in entry_list)
    return [replace(each, item=item) for each, item in zip(values, items, strict=True)]


def require_readable(results: Iterable[EntryFeatures]) -> list[EntryFeatures]:
    """Returns `results` as a list, or raises the first extraction error as soon as it occurs."""
    readable = []
    for features in results:
        if features.errors:
            raise features.errors[0]
        readable.append(features)
    return readable


def stack_descriptors(results: Sequence[EntryFeatures], dim: int) -> np.ndarray:
    """Returns the `(n, dim)` descriptors of `results`. A missing one is zero, which matches nothing."""
    descriptors = [np.zeros(dim) if each.descriptor is None else each.descriptor for each in results]
    return np.array(descriptors, np.float32).reshape(len(descriptors), dim)


def normalize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Returns `descriptors` as float32 unit vectors, however small their norms. Zero vectors stay zero."""
    descriptors = np.asarray(descriptors, np.float32)
    norms = np.sqrt(np.einsum("nd,nd->n", descriptors, descriptors))[:, None]
    if not np.isfinite(norms).all():
        raise InputError("Descriptors contain NaN or infinite values. Omit the rows of unreadable images.")
    return descriptors / np.where(norms, norms, 1)
