import keras
import numpy as np

from keras_vlad.training.optimizers import PaperSGD, ScheduledAdam


def test_paper_sgd_applies_decay_through_momentum():
    variable, optimizer = keras.Variable([2.0, -1.0]), PaperSGD(0.1, [0.5])
    weight, momentum = np.array([2.0, -1.0]), 0
    for gradient in ([1.0, 0.0], [0.5, 2.0], [0.0, 0.0]):
        optimizer.apply([keras.ops.array(gradient)], [variable])
        momentum = 0.9 * momentum - 0.001 * weight - gradient
        weight = weight + 0.05 * momentum
    np.testing.assert_allclose(variable.numpy(), weight, rtol=1e-6)


def test_scheduled_adam_uses_per_variable_rates():
    variables, optimizer = [keras.Variable([0.0]), keras.Variable([0.0])], ScheduledAdam(0.1, [1, 0.01])
    optimizer.build(variables)
    optimizer.multiplier.assign(0.5)
    optimizer.apply([keras.ops.array([3.0])] * 2)
    np.testing.assert_allclose([v.numpy()[0] for v in variables], [-0.05, -0.0005], rtol=1e-4)
