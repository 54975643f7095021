"""The recipes' optimizers, with per-variable learning rates."""

from collections.abc import Sequence
from typing import Any, override

import keras

from keras_vlad.layers.pooling import Tensor
from keras_vlad.models.keras_compat import get_variable_index

RECIPE_NAME = "recipe"
"""Names the placeholder optimizer and loss of a zoo model, which `fit` replaces with the recipe's."""


def unwrap_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the inner optimizer of a `LossScaleOptimizer`, or `optimizer` itself."""
    is_wrapped = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_wrapped else optimizer


class ScheduledOptimizer(keras.optimizers.Optimizer):
    """Updates variable `i` at the rate `learning_rate * factors[i] * multiplier`.

    The recipe's schedule sets `multiplier`, which leaves `learning_rate` to the user's callbacks.
    """

    def __init__(self, learning_rate: float, factors: Sequence[float], **kwargs: Any) -> None:
        super().__init__(learning_rate=float(learning_rate), name=RECIPE_NAME, **kwargs)
        self.factors = tuple(factors)

    @override
    def build(self, variables: list[keras.Variable]) -> None:
        self.multiplier = self.add_variable((), "ones", name="multiplier")
        super().build(variables)

    def _scale_rate(self, variable: Tensor, learning_rate: Tensor) -> Tensor:
        return learning_rate * self.factors[get_variable_index(self, variable)] * self.multiplier


class ScheduledAdam(ScheduledOptimizer, keras.optimizers.Adam):
    """Adam with per-variable learning rates."""

    @override
    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        super().update_step(gradient, variable, self._scale_rate(variable, learning_rate))


class PaperSGD(ScheduledOptimizer):
    """The NetVLAD paper's update: `m = 0.9 m - 0.001 w - g; w += rate * m`.

    Unlike Keras' `weight_decay`, the decay passes through the momentum.
    """

    @override
    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self.momenta = self.add_optimizer_variables(variables, "momentum")

    @override
    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        momentum = self.momenta[get_variable_index(self, variable)]
        self.assign(momentum, 0.9 * momentum - 0.001 * variable - gradient)
        self.assign_add(variable, self._scale_rate(variable, learning_rate) * momentum)
