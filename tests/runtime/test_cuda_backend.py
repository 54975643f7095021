"""The calls to the CUDA provider, with a fake session that runs on the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_vlad import Encoder
from keras_vlad.core.errors import DeviceError
from keras_vlad.runtime import ort_session
from keras_vlad.runtime.ort_session import CPU, CUDA
from tests.runtime.stored import FACE_MODEL, FLOAT16_MODEL, IMAGES, KERAS_OUTPUTS, MEMBERS, PLACE_MODEL


@pytest.fixture
def fake_cuda(monkeypatch):
    class FakeCudaSession(ort_session.ort.InferenceSession):
        failure, batch_sizes = None, None

        def __init__(self, model, session_options, providers, options, **kwargs):
            super().__init__(model, session_options, [CPU], **kwargs)
            self.requested = providers, options[0]

        def get_providers(self):
            return self.requested[0]

        def run(self, names, inputs):
            if FakeCudaSession.failure:
                raise RuntimeError(FakeCudaSession.failure)
            FakeCudaSession.batch_sizes.append(len(next(iter(inputs.values()))))
            return super().run(names, inputs)

    FakeCudaSession.batch_sizes = []
    monkeypatch.setattr(ort_session.ort, "InferenceSession", FakeCudaSession)
    monkeypatch.setattr(ort_session.ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(ort_session, "_load_cuda_libraries", lambda: None)
    return FakeCudaSession


def test_short_last_batch_is_padded_and_single_image_is_not(fake_cuda):
    encoder = Encoder(PLACE_MODEL, device="cuda")
    descriptors = encoder.embed(np.tile(IMAGES, (9, 1, 1, 1)))
    assert_allclose(descriptors, np.tile(KERAS_OUTPUTS["places"], (9, 1)), atol=1e-5)
    encoder.embed(IMAGES[:1])
    assert fake_cuda.batch_sizes == [32, 32, 1]
    members = np.tile(MEMBERS, (9, 1, 1, 1))
    assert_allclose(
        Encoder(FACE_MODEL, device="cuda").embed_sets([members]), KERAS_OUTPUTS["descriptor"], atol=1e-4
    )


@pytest.mark.parametrize(("file", "use_tf32"), [(PLACE_MODEL, "0"), (FLOAT16_MODEL, "1")])
def test_float16_file_forces_tf32(fake_cuda, file, use_tf32):
    assert Encoder(file, device="cuda", tf32=False)._session.requested[1]["use_tf32"] == use_tf32


@pytest.mark.parametrize("failure", ["Failed to load libcudnn.so.9", "Failed to allocate memory for buffer"])
def test_cuda_failure_at_first_run_raises_device_error(fake_cuda, failure):
    fake_cuda.failure = failure
    with pytest.raises(DeviceError, match="nvidia-smi"):
        Encoder(PLACE_MODEL, device="cuda").embed(IMAGES)
