import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.index.search.thresholds import estimate_threshold


@pytest.mark.parametrize(("count", "rate"), [(99, 0.01), (19, 0.05), (499, 0.1)])
def test_threshold_is_unbiased(count, rate):
    samples = np.random.default_rng(0).random((2000, count))
    assert np.mean([1 - estimate_threshold(scores, rate) for scores in samples]) == pytest.approx(
        rate, rel=0.1
    )


def test_too_few_scores_raise():
    with pytest.raises(InputError, match="needs 99 images"):
        estimate_threshold(np.arange(98), 0.01)
