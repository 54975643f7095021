"""Losses on the pairs of descriptors in a batch."""

from typing import Any, override

import keras
from keras import ops

from keras_vlad.layers.pooling import Tensor

_MASKED = 1e9  # Fill value that excludes masked pairs from a minimum or maximum.


class PairLoss(keras.losses.Loss):
    """Base class of the pair losses. Each sample of a batch is a query against all the others.

    Call arguments:
        y_true: Labels, `(batch,)` or one-hot. Samples with the same label are positives.
        y_pred: `(batch, dim)` unit descriptors.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})

    @override
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        is_one_hot = len(y_true.shape) == 2 and y_true.shape[1] != 1
        labels = ops.argmax(y_true, axis=1) if is_one_hot else ops.reshape(y_true, (-1,))
        same_label, indices = ops.equal(labels[:, None], labels), ops.arange(ops.shape(labels)[0])
        positive = same_label & ops.not_equal(indices[:, None], indices)
        return self.compute_query_losses(_compute_distances(y_pred), positive, ~same_label)[0]

    def compute_objective(self, relations: Tensor, descriptors: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns a step's loss and logs. `relations[i, j]` is 1 for a positive and -1 for a negative."""
        distances, positive, negative = _compute_distances(descriptors), relations > 0, relations < 0
        queries = ops.any(positive, axis=1)
        negative &= queries[:, None]
        losses, active = self.compute_query_losses(distances, positive, negative)
        logs = {
            "loss": _masked_mean(losses, queries),
            "active_triplets": _masked_mean(ops.cast(active, "float32"), negative),
            "positive_distance": _masked_mean(_masked_min(distances, positive), queries),
            "negative_distance": _masked_mean(distances, negative),
        }
        return ops.sum(losses) / _count_at_least_one(self._get_normalization_mask(queries, active)), logs

    def compute_query_losses(
        self, distances: Tensor, positive: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns each query's loss and the mask of active negatives. All inputs are `(batch, batch)`."""
        raise NotImplementedError

    def _get_normalization_mask(self, queries: Tensor, active: Tensor) -> Tensor:
        """Returns the mask whose count normalizes a step's summed loss."""
        return queries


@keras.saving.register_keras_serializable("keras_vlad")
class RankingLoss(PairLoss):
    """The NetVLAD paper's weakly supervised ranking loss.

    A query adds `sum_j max(0, min_i d(q, p_i) + margin - d(q, n_j))`, with `d` the squared distance, or
    nothing if it has no positive. Only the nearest positive must match, so the others may be noisy.

    Example:
        >>> float(RankingLoss(0.5)([0, 0, 1], [[1.0, 0.0], [1.0, 0.0], [1.0, 0.0]]))  # (0.5 + 0.5 + 0) / 3
        0.333...
    """

    def __init__(self, margin: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.margin = margin

    @override
    def compute_query_losses(
        self, distances: Tensor, positive: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor]:
        violation = _masked_min(distances, positive)[:, None] + self.margin - distances
        active = negative & ops.any(positive, axis=1, keepdims=True) & (violation > 0)
        return ops.sum(ops.where(active, violation, 0), axis=1), active

    def _get_normalization_mask(self, queries: Tensor, active: Tensor) -> Tensor:
        return active  # As in the authors' code: keeps the step size as fewer triplets stay active.

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"margin": self.margin}


@keras.saving.register_keras_serializable("keras_vlad")
class ContrastiveLoss(PairLoss):
    """InfoNCE (van den Oord et al. 2018): a softmax over each positive and all the negatives.

    A query adds the mean over its positives of `log(1 + sum_j exp((s(q, n_j) - s(q, p)) / temperature))`,
    with `s` the cosine similarity. Every positive must match, so this requires reliable labels.
    """

    def __init__(self, temperature: float = 0.05, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.temperature = temperature

    @override
    def compute_query_losses(
        self, distances: Tensor, positive: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = -distances / (2 * self.temperature)
        log_sum = ops.logsumexp(ops.where(negative, logits, -_MASKED), axis=1, keepdims=True)
        losses = ops.sum(ops.where(positive, ops.softplus(log_sum - logits), 0), axis=1)
        count = ops.maximum(ops.sum(ops.cast(positive, "float32"), axis=1), 1)
        farthest = -_masked_min(-distances, positive)
        return losses / count, negative & (distances <= farthest[:, None])

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"temperature": self.temperature}


@keras.saving.register_keras_serializable("keras_vlad")
class MultiSimilarityLoss(PairLoss):
    """The multi-similarity loss (Wang et al. 2019) with its miner, for batches of a few images per place.

    Args:
        alpha: Scale of the positive term.
        beta: Scale of the negative term.
        base: Similarity threshold between positives and negatives.
        epsilon: Mining margin: a pair is kept if it is within `epsilon` of being misranked.
    """

    def __init__(
        self, *, alpha: float = 1.0, beta: float = 50.0, base: float = 0, epsilon: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.alpha, self.beta, self.base, self.epsilon = alpha, beta, base, epsilon

    @override
    def compute_query_losses(
        self, distances: Tensor, positive: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor]:
        similarity = 1 - distances / 2
        hardest_positive = _masked_min(similarity, positive)[:, None]
        hardest_negative = ops.max(ops.where(negative, similarity, -_MASKED), axis=1, keepdims=True)
        mined_positive = positive & (similarity - self.epsilon < hardest_negative)
        mined_negative = negative & (similarity + self.epsilon > hardest_positive)
        positive_term = _log_one_plus_sum_exp(self.alpha * (self.base - similarity), mined_positive)
        negative_term = _log_one_plus_sum_exp(self.beta * (similarity - self.base), mined_negative)
        return positive_term / self.alpha + negative_term / self.beta, mined_negative

    @override
    def get_config(self) -> dict[str, Any]:
        names = "alpha", "beta", "base", "epsilon"
        return super().get_config() | {name: getattr(self, name) for name in names}


def _compute_distances(x: Tensor) -> Tensor:
    """Returns pairwise squared distances. Without a square root, equal rows have a finite gradient."""
    squared_norms = ops.sum(x * x, axis=1)
    return squared_norms[:, None] + squared_norms - 2 * ops.matmul(x, ops.transpose(x))


def _masked_min(values: Tensor, mask: Tensor) -> Tensor:
    return ops.min(ops.where(mask, values, _MASKED), axis=1)


def _log_one_plus_sum_exp(values: Tensor, mask: Tensor) -> Tensor:
    return ops.logsumexp(ops.pad(ops.where(mask, values, -_MASKED), ((0, 0), (0, 1))), axis=1)


def _count_at_least_one(mask: Tensor) -> Tensor:
    return ops.maximum(ops.sum(ops.cast(mask, "float32")), 1)


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return ops.sum(ops.where(mask, values, 0)) / _count_at_least_one(mask)
