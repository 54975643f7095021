"""Ensures that `fit` on arrays puts positive pairs in its batches, without which a pair loss is zero."""

import math
from typing import Any

import keras
import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info, log_warning
from keras_vlad.training.kmeans_init import take_rows

_KERAS_BATCH_SIZE = 32


def ensure_positive_pairs(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `keras.Model.fit`, modified so that batches contain positive pairs.

    With `shuffle=True`, arrays are shuffled in pairs if most samples would otherwise have no positive.
    """
    if not isinstance(callbacks := arguments.get("callbacks") or [], keras.callbacks.CallbackList):
        arguments = arguments | {"callbacks": [*keras.tree.flatten(callbacks), _ZeroLossWarning()]}
    if arguments.get("y") is None:
        return arguments
    y = keras.ops.convert_to_numpy(arguments["y"])
    batch_size = arguments.get("batch_size") or _KERAS_BATCH_SIZE
    labels = y.argmax(axis=1) if y.ndim == 2 and y.shape[1] > 1 else y.ravel()
    train_count = math.floor(len(labels) * (1 - arguments.get("validation_split", 0)))
    labels, shuffle = labels[:train_count], arguments.get("shuffle", True) is True
    if len(np.unique(labels)) in (1, train_count) or batch_size < 3:
        raise InputError(
            "A pair loss compares a positive (another sample of the same label) with other labels. "
            "It requires at least two labels, a repeated label, and `batch_size` >= 3."
        )
    if not shuffle and not _compute_positive_rate(labels, batch_size):
        raise InputError(
            f"With batch_size={batch_size}, no batch holds a positive (another sample of the same label), "
            "so the loss would be 0. Sort the samples by label, or omit `shuffle=False`."
        )
    if not shuffle or _compute_positive_rate(np.random.default_rng(0).permutation(labels), batch_size) >= 0.5:
        return arguments
    log_info(f"Random batches of {batch_size} would have few positives, so samples are shuffled in pairs.")
    arrays = tuple(arguments.pop(name, None) for name in ("x", "y", "sample_weight"))
    arrays = keras.tree.map_structure(keras.ops.convert_to_numpy, keras.utils.pack_x_y_sample_weight(*arrays))
    if arguments.pop("validation_split", 0):
        arguments.setdefault("validation_data", take_rows(arrays, slice(train_count, None)))
    return arguments | {"x": _PairedBatches(arrays, labels, batch_size)}


def _compute_positive_rate(labels: np.ndarray, batch_size: int) -> float:
    """Returns the fraction of samples whose batch contains another sample of their label."""
    _, counts = np.unique(np.c_[np.arange(len(labels)) // batch_size, labels], axis=0, return_counts=True)
    return counts[counts > 1].sum() / len(labels)


class _PairedBatches(keras.utils.PyDataset):
    """Yields each sample once per epoch, shuffled so that it is adjacent to another of its label."""

    def __init__(self, arrays: Any, labels: np.ndarray, batch_size: int) -> None:
        super().__init__()
        self.arrays, self.batch_size = arrays, batch_size
        order = np.argsort(labels, kind="stable")
        self.label_groups = np.split(order, np.unique(labels[order], return_index=True)[1][1:])
        self.on_epoch_end()

    def on_epoch_end(self) -> None:
        pairs = []
        for group in self.label_groups:  # `keras.utils.set_random_seed` seeds NumPy's global generator.
            pairs += np.array_split(np.random.permutation(group), max(1, len(group) // 2))
        self.order = np.concatenate([pairs[i] for i in np.random.permutation(len(pairs))])

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def __getitem__(self, index: int) -> Any:
        return take_rows(self.arrays, self.order[index * self.batch_size : (index + 1) * self.batch_size])


class _ZeroLossWarning(keras.callbacks.Callback):
    """Warns if the first epoch's loss is 0, since a dataset's labels cannot be checked in advance."""

    def on_train_begin(self, logs: dict | None = None) -> None:
        self.is_first_epoch = True

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        if self.is_first_epoch and logs["loss"] == 0:
            log_warning(
                "The loss was 0 throughout the first epoch. Either no batch holds a positive (another "
                "sample of the same label), or the model already separates the labels."
            )
        self.is_first_epoch = False
