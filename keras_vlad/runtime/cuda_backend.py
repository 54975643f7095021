"""The `InferenceBackend` for onnxruntime's CUDA provider."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from keras_vlad.runtime.backend import InferenceBackend
from keras_vlad.runtime.ort_session import run_session

_MAX_PADDING_FACTOR = 4


class CudaBackend(InferenceBackend):
    """Pads a short batch to the previous batch size, because cuDNN plans again for each new shape."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session
        self._previous_shape: tuple[int, ...] = ()

    def run(self, output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
        """Returns the named outputs, without the padding rows."""
        previous, batch_size = self._previous_shape, len(inputs[0])
        if (
            inputs[0].shape[1:] == previous[1:]
            and batch_size < previous[0] <= _MAX_PADDING_FACTOR * batch_size
        ):
            inputs = tuple(np.resize(batch, (previous[0], *batch.shape[1:])) for batch in inputs)
        self._previous_shape = inputs[0].shape
        return [output[:batch_size] for output in run_session(self._session, output_names, *inputs)]
