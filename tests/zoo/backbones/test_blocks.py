import numpy as np
import pytest
import tensorflow as tf
import torch

from keras_vlad.zoo.backbones.blocks import MapNorm


@pytest.mark.parametrize("training", [True, False])
def test_map_norm_outputs_gradients_and_statistics_match_pytorch(training):
    x, upstream = np.random.default_rng(0).normal(1, 2, (2, 4, 3, 5, 6)).astype(np.float32)
    layer, reference = MapNorm(momentum=0.9, epsilon=1e-5), torch.nn.BatchNorm2d(6).train(training)
    with tf.GradientTape() as tape:
        tape.watch(inputs := tf.constant(x))
        outputs = layer(inputs, training=training)
    gradients = tape.gradient(outputs, [inputs, layer.gamma], tf.constant(upstream))

    reference_inputs = torch.tensor(x, requires_grad=True)
    expected = reference(reference_inputs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    expected.backward(torch.tensor(upstream))
    actual_values = outputs, *gradients, layer.moving_mean, layer.moving_variance
    expected_values = (
        expected.detach(),
        reference_inputs.grad,
        reference.weight.grad,
        reference.running_mean,
        reference.running_var,
    )
    for actual, reference_value in zip(actual_values, expected_values, strict=True):
        np.testing.assert_allclose(actual.numpy(), reference_value.numpy(), atol=1e-4)
