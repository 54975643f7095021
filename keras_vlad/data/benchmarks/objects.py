"""Reads the object retrieval benchmarks Oxford5k, Paris6k and INRIA Holidays."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.data.sources import list_files_by_suffix, require_existing_path
from keras_vlad.data.tabular.reader import make_line_error, read_token_lines
from keras_vlad.media.crops import Crop
from keras_vlad.media.file_discovery import list_images

_QUERY_SUFFIX = "_query.txt"
_HOLIDAYS_NAME = re.compile(r"1\d{5}")
_HOLIDAYS_GROUP_SIZE_LIMIT = 50


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Objects:
    """An object retrieval benchmark, as returned by `data.objects`.

    Args:
        database: The database images.
        queries: The query images or crops.
        positives: For each query, the indices of the relevant database images.
        ignored: For each query, the indices that count as neither positive nor negative.
    """

    database: list[StrPath]
    queries: list[StrPath]
    positives: list[np.ndarray]
    ignored: list[np.ndarray]

    def __repr__(self) -> str:
        return f"Objects({len(self.database):,} database photos, {len(self.queries):,} queries)"


def objects(path: StrPath, *, images: StrPath | None = None, margin: float = 0.0) -> Objects:
    """Loads Oxford5k, Paris6k or INRIA Holidays.

    Args:
        path: A directory with the `*_query.txt`, `*_good.txt`, `*_ok.txt` and `*_junk.txt` lists in it or
            in a subdirectory; or with the numbered images of Holidays.
        images: The image directory, if the images are not under `path`.
        margin: The pixels to add to each side of a query's box. Infinity selects the whole image.
    """
    root = require_existing_path(path)
    database = list_images(root if images is None else images, allow_empty=True)
    if not database:
        raise InputError(f"No images in {images or root}. Pass their directory as `images` (--images).")
    if query_files := _find_query_files(root):
        return _read_oxford(query_files, database, margin)
    if not _is_holidays(database):
        raise InputError(f"{root} has neither *{_QUERY_SUFFIX} lists nor Holidays images (100000.jpg).")
    groups, ranks = np.divmod([int(image.stem) for image in database], 100)
    query_indices = np.flatnonzero(ranks == 0)
    return Objects(
        database=list(database),
        queries=[database[index] for index in query_indices],
        positives=[np.setdiff1d(np.flatnonzero(groups == groups[index]), index) for index in query_indices],
        ignored=list(query_indices[:, None]),
    )


def is_object_benchmark(root: Path) -> bool:
    """Returns whether `root` is a directory in a format that `objects` reads."""
    if not root.is_dir():
        return False
    candidates = (file for pattern in ("1*00.*", "*/1*00.*") for file in root.glob(pattern))
    has_holidays_query = any(_HOLIDAYS_NAME.fullmatch(file.stem) for file in candidates)
    return bool(_find_query_files(root)) or (has_holidays_query and _is_holidays(list_images(root)))


def _find_query_files(root: Path) -> list[Path]:
    directories = (root, *sorted(root.glob("*/")))
    return [file for directory in directories for file in list_files_by_suffix(directory, (_QUERY_SUFFIX,))]


def _is_holidays(images: list[Path]) -> bool:
    """Returns whether the names have six digits and form small groups that start at multiples of 100."""
    stems = {image.stem for image in images}
    if len(stems) < len(images) or not all(map(_HOLIDAYS_NAME.fullmatch, stems)):
        return False
    group_sizes = Counter(stem[:4] for stem in stems)
    has_all_queries = all(f"{group}00" in stems for group in group_sizes)
    return has_all_queries and 1 < max(group_sizes.values()) < _HOLIDAYS_GROUP_SIZE_LIMIT


def _read_oxford(query_files: list[Path], images: list[Path], margin: float) -> Objects:
    indices = {image.stem: index for index, image in enumerate(images)}
    if len(indices) < len(images):
        image = next(image for index, image in enumerate(images) if indices[image.stem] != index)
        raise InputError(f"Ambiguous lists: {image} and {images[indices[image.stem]]} share a stem.")
    missing = set()

    def read_indices(query_file: Path, *kinds: str) -> np.ndarray:
        files = [query_file.with_name(query_file.name[: -len("query.txt")] + f"{kind}.txt") for kind in kinds]
        stems = {" ".join(tokens) for file in files for _, tokens in read_token_lines(file)}
        missing.update(stems - indices.keys())
        return np.array(sorted(indices[stem] for stem in stems if stem in indices), int)

    positives = [read_indices(file, "good", "ok") for file in query_files]
    ignored = [read_indices(file, "junk") for file in query_files]
    if missing:  # Paris6k has 20 corrupt files, which most distributions omit.
        message = f"{len(missing):,} listed images are missing, such as {min(missing)}"
        if len(missing) > len(images) / 100:
            raise InputError(f"{message}. Evaluation requires the complete dataset.")
        log_info(f"{message}. They are ignored.")
    image_by_stem = {image.stem: image for image in images}
    queries: list[StrPath] = [_read_query(file, image_by_stem, margin) for file in query_files]
    return Objects(database=list(images), queries=queries, positives=positives, ignored=ignored)


def _read_query(path: Path, image_by_stem: dict[str, Path], margin: float) -> Crop:
    line_number, tokens = next(read_token_lines(path), (1, []))
    try:
        left, top, right, bottom = map(float, tokens[1:])
    except ValueError as error:
        raise make_line_error(path, line_number, tokens, "image left top right bottom") from error
    stem = tokens[0] if tokens[0] in image_by_stem else tokens[0].removeprefix("oxc1_")
    if stem not in image_by_stem:
        raise InputError(f"{path} refers to the image {stem}, which is missing.")
    return Crop(image_by_stem[stem], (left - margin, top - margin, right + margin, bottom + margin))
