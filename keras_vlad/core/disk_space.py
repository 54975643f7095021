"""Checking free disk space before a large write."""

import shutil
from pathlib import Path

from tqdm import tqdm

from keras_vlad.core.errors import InputError


def format_size(byte_count: int) -> str:
    """Returns `byte_count` with a decimal prefix, such as `"1.50GB"`."""
    return tqdm.format_sizeof(byte_count, "B", 1000)


def check_free_space(directory: Path, required_bytes: int, advice: str) -> None:
    """Raises `InputError` with `advice` if the file system of `directory` has too little free space."""
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        sizes = f"{format_size(required_bytes)} required, {format_size(free_bytes)} free"
        raise InputError(f"Not enough disk space: {sizes}. {advice}")
