"""The backend-specific parts of training: compiled forward passes and `tf.distribute` support."""

import keras

from keras_vlad.core.errors import InputError
from keras_vlad.training.backends.base import TrainingBackend


def create_backend(model: keras.Model) -> TrainingBackend:
    """Returns the implementation for the active Keras backend, on the devices of `model`."""
    match keras.backend.backend():
        case "tensorflow":
            from keras_vlad.training.backends.tensorflow import TensorFlowBackend

            return TensorFlowBackend(model.distribute_strategy)
        case "jax":
            from keras_vlad.training.backends.jax import JaxBackend

            return JaxBackend()
        case "torch":
            from keras_vlad.training.backends.torch import TorchBackend

            return TorchBackend()
        case name:
            raise InputError(f"Training requires TensorFlow, JAX or PyTorch. Received: KERAS_BACKEND={name}")
