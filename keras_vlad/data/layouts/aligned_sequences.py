"""Reads frame-aligned sequences: traversals of one route in which equal frame numbers show one place."""

import re
from pathlib import Path

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.data.item import Item
from keras_vlad.data.sources import ImageDirectory
from keras_vlad.media.file_discovery import get_natural_sort_key


def read_sequences(directories: list[ImageDirectory]) -> list[list[Item]]:
    """Returns the first sequence as the database and the rest as queries. Videos are numbered later."""
    if videos := find_video_pair(directories):
        return [[Item(str(video), frame=0)] for video in videos]
    sequences = directories if len(directories) == 2 else directories[0].get_subdirectories()
    numbers = parse_frame_numbers(sequences) if len(sequences) > 1 else None
    if numbers is None:
        lengths = [len(sequence.images) for sequence in sequences]
        if len(sequences) < 2 or len(set(lengths)) > 1:
            raise InputError(
                "layout='frames' needs a directory per sequence, with the same frame numbers or equally "
                f"many images. Received: directories with {lengths} images."
            )
        sort_keys = [list(map(get_natural_sort_key, sequence.images)) for sequence in sequences]
        numbers = [np.argsort(np.argsort(keys)).tolist() for keys in sort_keys]
    items = [
        Item(str(image), sequence=sequence.path.name, frame=frame)
        for sequence, frames in zip(sequences, numbers, strict=True)
        for image, frame in zip(sequence.images, frames, strict=True)
    ]
    return [items[: len(numbers[0])], items[len(numbers[0]) :]]


def find_video_pair(directories: list[ImageDirectory]) -> list[Path]:
    """Returns the videos if `directories` contain exactly two and no images, and `[]` otherwise."""
    files = [file for directory in directories for file in directory.files]
    return files if len(files) == 2 and not any(directory.images for directory in directories) else []


def parse_frame_numbers(sequences: list[ImageDirectory]) -> list[list[int]] | None:
    """Returns the last number in each image name, if they are unique per sequence and 80% are shared."""
    digit_runs = [[re.findall(r"\d+", image.stem) for image in sequence.images] for sequence in sequences]
    numbers = [[int(runs[-1]) for runs in sequence if runs] for sequence in digit_runs]
    lengths, unique = [len(sequence.images) for sequence in sequences], list(map(set, numbers))
    if list(map(len, unique)) != lengths or len(set.intersection(*unique)) < max(1, 0.8 * min(lengths)):
        return None
    return numbers
