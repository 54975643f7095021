"""Classification losses on per-identity scores."""

from typing import Any, override

import keras
from keras import ops

from keras_vlad.layers.pooling import Tensor


@keras.saving.register_keras_serializable("keras_vlad")
class CosineMarginLoss(keras.losses.Loss):
    """Cross-entropy on `scale * cosine`, with `margin` subtracted for the true identity (CosFace).

    `y_true` holds `(batch,)` identities and `y_pred` `(batch, identities)` cosines.
    """

    def __init__(self, *, scale: float = 30.0, margin: float = 0.35, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.scale, self.margin = scale, margin

    @override
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        targets = _encode_one_hot(y_true, y_pred)
        logits = self.scale * (y_pred - self.margin * targets)
        return ops.categorical_crossentropy(targets, logits, from_logits=True)

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"scale": self.scale, "margin": self.margin}


@keras.saving.register_keras_serializable("keras_vlad")
class OneVersusAllLoss(keras.losses.Loss):
    """The GhostVLAD paper's logistic loss, on the true identity and the top-`hardest` negative ones.

    `y_true` holds `(batch,)` identities and `y_pred` `(batch, identities)` scores. The logits are
    `scale * (score - threshold)`, which suits cosines; for raw logits, pass `scale=1, threshold=0`.
    """

    def __init__(
        self, *, hardest: int = 20, scale: float = 20.0, threshold: float = 0.6, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.hardest, self.scale, self.threshold = hardest, scale, threshold

    @override
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        targets, logits = _encode_one_hot(y_true, y_pred), self.scale * (y_pred - self.threshold)
        negatives, _ = ops.top_k(logits - 1e9 * targets, min(self.hardest, y_pred.shape[-1] - 1))
        return ops.softplus(-ops.sum(targets * logits, axis=-1)) + ops.sum(ops.softplus(negatives), axis=-1)

    @override
    def get_config(self) -> dict[str, Any]:
        names = "hardest", "scale", "threshold"
        return super().get_config() | {name: getattr(self, name) for name in names}


def _encode_one_hot(labels: Tensor, scores: Tensor) -> Tensor:
    return ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), scores.shape[-1], dtype="float32")
