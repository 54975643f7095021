import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.numerics.member_weights import compute_member_weights


def test_track_has_the_weight_of_one_still_image():
    weights = compute_member_weights(8, ["video", None, "video", 7, None, "", np.nan, np.nan])
    np.testing.assert_array_equal(weights, [0.5, 1, 0.5, 1, 1, 1, 1, 1])
    np.testing.assert_array_equal(compute_member_weights(4, np.zeros(4, int)), [0.25] * 4)
    np.testing.assert_array_equal(compute_member_weights(2), [1, 1])


def test_track_count_mismatch_raises():
    with pytest.raises(InputError, match="each of 3 members"):
        compute_member_weights(3, [1, 2])
