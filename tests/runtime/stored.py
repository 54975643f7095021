"""The exported samples, and Keras' outputs for five images. `tests.export.models` wrote them."""

from pathlib import Path

import numpy as np

DIRECTORY = Path(__file__).parents[1] / "stored"
PLACE_MODEL, FLOAT16_MODEL, FACE_MODEL = (
    DIRECTORY / f"{name}.onnx" for name in ("places", "places_cuda_float16", "faces")
)
KERAS_OUTPUTS = dict(np.load(DIRECTORY / "onnx_outputs.npz"))
IMAGES = KERAS_OUTPUTS["pictures"]
MEMBERS = IMAGES[:, :24, :24]
