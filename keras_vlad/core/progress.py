"""Progress bars on stderr, which leaves stdout for results."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from keras_vlad.core.log import is_level_enabled

if TYPE_CHECKING:
    from tqdm import tqdm


def create_progress_bar(description: str, total: int, unit: str = "image") -> tqdm | _NullProgressBar:
    """Returns a progress bar that is hidden for the first second, and at log levels above `INFO`."""
    if total == 1 or not is_level_enabled(logging.INFO):
        return _NullProgressBar()  # Importing tqdm would add 10% to a cold search.
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(desc=description, total=total, unit=unit, delay=1, leave=False, mininterval=interval)


class _NullProgressBar:
    n = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None: ...

    def update(self, count: int = 1) -> None: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discards output to file descriptor 2, which TensorFlow writes at import regardless of log level."""
    saved_stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), 2)
            yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
