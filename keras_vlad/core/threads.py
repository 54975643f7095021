"""A scoped limit on BLAS threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_active_limit, _scope_count = ExitStack(), 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Runs BLAS on one thread within the block. Use it for small products between inference calls.

    After a multithreaded product, OpenBLAS workers spin for 0.1 s on the cores that the model needs, unless
    `OPENBLAS_THREAD_TIMEOUT` is set, as in the CLI. The limit is process-wide, so scopes are counted.
    """
    global _scope_count
    with _LOCK:
        if not _scope_count and "OPENBLAS_THREAD_TIMEOUT" not in os.environ:
            _active_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _scope_count += 1
    try:
        yield
    finally:
        with _LOCK:
            _scope_count -= 1
            if not _scope_count:
                _active_limit.close()


@cache
def _get_controller() -> ThreadpoolController:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
