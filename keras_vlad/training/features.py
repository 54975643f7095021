"""Loads the outputs of frozen layers, computing them once per image."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from keras import ops

from keras_vlad.core.errors import ImageError
from keras_vlad.core.log import log_warning
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.layers.pooling import Tensor
from keras_vlad.media.batches import load_batches
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.media.resize import ResizeRule
from keras_vlad.training.backends.base import ForwardFunction
from keras_vlad.training.cache import FeatureCache

BATCH_SIZE = 32
_MAX_PENDING_SHAPES = 4


def warn_skipped_image(index: int, error: ImageError) -> None:
    """Logs an unreadable image. This is an `on_error` handler."""
    log_warning(f"Skipped: {error}")


load_image_batches = partial(load_batches, batch_size=BATCH_SIZE, on_error=warn_skipped_image)


def find_most_common_size(images: Sequence[ImageInput], rule: ResizeRule) -> ResizeRule:
    """Returns a fixed rule with the size that `rule` most often gives a sample of `images`."""
    if rule.mode == "fixed":
        return rule
    counts: Counter[tuple[int, int]] = Counter()
    for _, batch in load_image_batches(images[:: len(images) // 200 + 1], rule, task="Sampling image sizes"):
        counts[batch.shape[1:3]] += len(batch)
    return ResizeRule("fixed", *counts.most_common(1)[0][0])


@dataclass(frozen=True, eq=False)
class FeatureLoader:
    """Applies `extract_features` to `images` on first use, and then reads the result from `cache`."""

    images: Sequence[ImageInput]
    rule: ResizeRule
    extract_features: ForwardFunction
    cache: FeatureCache

    def load_features(self, indices: np.ndarray) -> Tensor:
        """Returns the stacked features of `indices`, whose resized images must have one size."""
        features_by_index = dict(self._iterate_features(np.unique(indices)))
        return _stack_features([features_by_index[index] for index in indices])

    def iterate_batches(self, indices: np.ndarray) -> Iterator[tuple[list[int], Tensor]]:
        """Yields `(indices, features)` batches of one shape, for distinct `indices`."""
        pending: dict[tuple, dict[int, Tensor]] = defaultdict(dict)
        for index, features in self._iterate_features(indices):
            shape = tuple(features.shape)
            pending[shape][index] = features
            is_full = len(pending[shape]) == BATCH_SIZE
            if is_full or len(pending) > _MAX_PENDING_SHAPES:
                batch = pending.pop(shape if is_full else next(iter(pending)))
                yield list(batch), _stack_features(list(batch.values()))
        for batch in pending.values():
            yield list(batch), _stack_features(list(batch.values()))

    def map_features(self, function: ForwardFunction, indices: np.ndarray, task: str) -> np.ndarray:
        """Applies `function` to batches of features, and returns one output row per index."""
        unique_indices, inverse = np.unique(indices, return_inverse=True)
        results = None
        with create_progress_bar(task, len(unique_indices)) as progress:
            for batch_indices, features in self.iterate_batches(unique_indices):
                outputs = function(features)
                if results is None:
                    results = np.empty((len(unique_indices), *outputs.shape[1:]), np.float32)
                results[np.searchsorted(unique_indices, batch_indices)] = outputs
                progress.update(len(batch_indices))
        assert results is not None
        return results if np.array_equal(unique_indices, indices) else results[inverse]

    def load_images(self, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields `(offsets into indices, images)` batches.

        An image that has become unreadable is replaced by a gray image, so that training continues.
        """
        unreadable: list[int] = []

        def record_error(offset: int, error: ImageError) -> None:
            warn_skipped_image(offset, error)
            unreadable.append(offset)

        images = [self.images[index] for index in indices]
        batches = load_image_batches(images, self.rule, on_error=record_error, task="Reading images")
        yield from ((list(offsets), batch) for offsets, batch in batches)
        for offset in unreadable:
            yield [offset], np.full((1, self.rule.height, self.rule.width, 3), 128, np.uint8)

    def _iterate_features(self, indices: np.ndarray) -> Iterator[tuple[int, Tensor]]:
        missing = [index for index in indices if (self, index) not in self.cache]
        yield from ((index, self.cache[self, index]) for index in indices if (self, index) in self.cache)
        for offsets, images in self.load_images(missing) if missing else ():
            for offset, features in zip(offsets, self.extract_features(images), strict=True):
                self.cache.add((self, missing[offset]), features)
                yield missing[offset], features


def _stack_features(arrays: list[Tensor]) -> Tensor:
    return np.stack(arrays) if all(isinstance(array, np.ndarray) for array in arrays) else ops.stack(arrays)
