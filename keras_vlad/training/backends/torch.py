"""Training on PyTorch."""

from collections.abc import Callable
from typing import override

import keras
import torch
from keras.ops import convert_to_numpy, convert_to_tensor

from keras_vlad.training.backends.base import ForwardFunction, Subnetwork, TrainingBackend


class TorchBackend(TrainingBackend):
    """Runs eagerly on one PyTorch device."""

    def __init__(self) -> None:
        self.on_gpu = keras.ops.zeros(()).device.type != "cpu"

    @override
    def compile_forward(self, network: Subnetwork) -> ForwardFunction:
        return torch.no_grad()(lambda batch: convert_to_numpy(network.call(convert_to_tensor(batch))))

    @override
    def wrap_train_function(self, model: keras.Model) -> Callable:
        step = model.train_step
        return lambda batch: step(tuple(map(convert_to_tensor, (*batch[0], batch[1])))) if batch else {}
