"""Checks that account for the sampling error of a measured rate."""

import math

from keras_vlad.core.errors import TrainingError
from keras_vlad.core.log import log_warning

MIN_SAMPLE_SIZE = 100


def warn_if_small_sample(count: int, unit: str) -> None:
    """Warns if `count` samples of `unit`, such as `"queries"`, give a wide 95% confidence interval."""
    if count < MIN_SAMPLE_SIZE:
        log_warning(
            f"There are too few {unit} for a reliable score: with {count}, the sampling error is "
            f"up to {100 / math.sqrt(max(count, 1)):.0f} percentage points. Use at least {MIN_SAMPLE_SIZE}."
        )


def check_reduced_recall(dim: int, recall: float, initial_recall: float, query_count: int) -> None:
    """Raises `TrainingError` if `recall` at `dim` is below `initial_recall` by more than sampling error."""
    summary = f"At dim={dim}, the validation recall is {recall:.1%}, against {initial_recall:.1%} initially"
    if initial_recall - recall > max(0.01, 0.5 / math.sqrt(query_count)):
        raise TrainingError(
            f"{summary}, so the dimension is not reduced. Increase `dim`, add images, or keep the full "
            "dimension. To accept the loss, reduce the trained model with `model.whiten`, or with "
            "`train --epochs 0 --dim` and no --val."
        )
    if recall < initial_recall:
        log_warning(f"{summary}. On {query_count:,} queries, that difference may be sampling error.")
