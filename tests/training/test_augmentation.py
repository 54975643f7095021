import numpy as np
import pytest

from keras_vlad.training import augmentation
from tests import tiny


@pytest.mark.parametrize("degradation", augmentation.DEGRADATIONS)
def test_degradation_removes_detail_and_preserves_structure(degradation):
    rng = np.random.default_rng(0)
    smooth = tiny.make_pattern(rng, (112, 112))
    face = (smooth + rng.integers(-39, 39, smooth.shape)).astype(np.uint8)
    degraded = degradation(face, rng)
    assert degraded.shape == face.shape and degraded.dtype == np.uint8
    assert (
        np.abs(np.diff(degraded.astype(int), axis=0)).mean()
        < np.abs(np.diff(face.astype(int), axis=0)).mean() / 2
    )
    assert np.corrcoef(degraded.ravel(), smooth.ravel())[0, 1] > 0.4
