from contextlib import ExitStack

import numpy as np  # noqa: F401 (loads BLAS)
import pytest
from threadpoolctl import ThreadpoolController

from keras_vlad.core import threads


@pytest.fixture
def get_thread_counts(monkeypatch):
    controller = ThreadpoolController().select(user_api="blas")
    monkeypatch.setattr(threads, "_get_controller", lambda: controller)
    with controller.limit(limits=2):
        yield lambda: {library["num_threads"] for library in controller.info()}


def test_limit_lasts_until_the_last_overlapping_scope_exits(get_thread_counts, monkeypatch):
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    with ExitStack() as second_scope:
        with threads.limit_blas_threads():
            second_scope.enter_context(threads.limit_blas_threads())
        assert get_thread_counts() == {1}
    assert get_thread_counts() == {2}


def test_limit_is_skipped_with_a_thread_timeout(get_thread_counts, monkeypatch):
    monkeypatch.setenv("OPENBLAS_THREAD_TIMEOUT", "16")
    with threads.limit_blas_threads():
        assert get_thread_counts() == {2}
