"""The stored samples on a real GPU."""

import numpy as np
import onnxruntime as ort
import pytest

from keras_vlad import Encoder
from keras_vlad.runtime.ort_session import CUDA
from keras_vlad.runtime.parity import check
from tests.runtime.stored import FACE_MODEL, FLOAT16_MODEL, IMAGES, KERAS_OUTPUTS, MEMBERS, PLACE_MODEL

pytestmark = pytest.mark.skipif(CUDA not in ort.get_available_providers(), reason="needs onnxruntime-gpu")


@pytest.mark.parametrize(
    ("file", "modes"),
    [(PLACE_MODEL, ["float32", "tf32"]), (FACE_MODEL, ["float32", "tf32"]), (FLOAT16_MODEL, ["float16"])],
)
def test_stored_samples_pass_parity_check(file, modes):
    report = check(file, device="cuda")
    assert [row.arithmetic for row in report.rows if row.provider == CUDA] == modes
    assert report.passed, report


def test_encoder_matches_keras():
    places, faces = (Encoder(file, device="cuda", tf32=False) for file in (PLACE_MODEL, FACE_MODEL))
    np.testing.assert_allclose(
        places.embed(np.tile(IMAGES, (9, 1, 1, 1))), np.tile(KERAS_OUTPUTS["places"], (9, 1)), atol=1e-4
    )
    np.testing.assert_allclose(faces.embed_sets([MEMBERS]), KERAS_OUTPUTS["descriptor"], atol=1e-4)
