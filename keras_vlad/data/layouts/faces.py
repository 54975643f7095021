"""Reads labeled faces from a directory per person or from a table."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.data.item import Item
from keras_vlad.data.sources import (
    DATABASE_NAMES,
    QUERY_NAMES,
    ImageDirectory,
    list_files_by_suffix,
    reject_split_parent,
    require_single_path,
    warn_skipped,
)
from keras_vlad.data.tabular.header import PATH_ALIASES, TABLE_SUFFIXES, normalize_column_name
from keras_vlad.data.tabular.reader import Table, detect_fields, read_table

_LANDMARK_FIELDS = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
_GENERIC_COLUMN_NAMES = ("label", "class", "id")  # Unrelated tables have these columns too.
_ALIASES = {
    "path": PATH_ALIASES,
    "person": (
        *("person", "personid", "identity", "subject", "subjectid"),
        *("label", "classid", "class", "name", "id"),
    ),
    "track": ("track", "trackid", "media", "mediaid", "video", "videoid"),
    "quality": ("quality", "qualityscore"),
} | {name: (name, f"p{name[::-1]}") for name in _LANDMARK_FIELDS}


def read_faces(source: Path | ImageDirectory, image_root: Path | None, *, strict: bool) -> list[Item]:
    """Reads the faces of a table or a directory. With `strict`, a directory must have identity labels."""
    open_table = partial(read_table, aliases=_ALIASES, required=("path", "person"), allow_empty=not strict)
    if isinstance(source, Path):
        return _parse_rows(open_table(source), image_root)
    candidates = list_files_by_suffix(source.path, TABLE_SUFFIXES)
    if tables := [file for file in candidates if {"path", "person"} <= detect_fields(file, _ALIASES)]:
        return _read_directory_table(open_table(require_single_path(tables)), source, image_root)
    groups = source.group_files()
    if strict:
        reject_split_parent(source.path)
        if {name.lower() for name in groups} <= {"", *DATABASE_NAMES, *QUERY_NAMES}:
            raise InputError(
                f"{source.path} needs a subdirectory for each person, or a CSV of `path` and `person`."
            )
    return [Item(str(file), person=name or None) for name, files in groups.items() for file in files]


def _read_directory_table(table: Table, directory: ImageDirectory, image_root: Path | None) -> list[Item]:
    """Reads a table inside `directory`, unless a generic label column contradicts the subdirectories."""
    faces, column_name = _parse_rows(table, image_root), table.get_column_name("person")
    is_generic = normalize_column_name(column_name) in _GENERIC_COLUMN_NAMES
    if is_generic and directory.conflicts_with_labels(faces, [face.person for face in faces]):
        raise InputError(
            f"The labels of {directory.path} could be its subdirectories, or the column `{column_name}` of "
            f"{table.path.name}. For the column, name it `person`. For the subdirectories, move the table."
        )
    warn_skipped(sorted(set(directory.files) - set(directory.match_files(faces))), f"{table.path} omits")
    return faces


def _parse_rows(table: Table, image_root: Path | None) -> list[Item]:
    people, tracks = table.get_labels("person"), table.get_cells("track")
    quality = table.parse_numbers("quality", required=True).tolist() if table.has_fields("quality") else None
    landmarks, extra_cells, faces = _parse_landmarks(table), table.get_extra_cells(), []
    first_rows: dict[object, int] = {}
    for row, path in enumerate(table.resolve_image_paths(image_root)):
        first_row = first_rows.setdefault((os.path.normpath(path), landmarks[row]), row)
        if people[first_row] != people[row]:
            raise table.make_error(
                row,
                f"{path} is labeled {people[first_row]} on line {table.line_numbers[first_row]}. For two "
                "faces in one image, give the landmarks of each, as x1, y1 to x5, y5.",
            )
        face = Item(
            path,
            person=people[row],
            landmarks=landmarks[row],
            sequence=tracks[row] or None,
            quality=quality[row] if quality else None,
            columns=extra_cells[row],
        )
        faces.append(face)
    return faces


def _parse_landmarks(table: Table) -> list[tuple[float, ...] | None]:
    landmarks: list[tuple[float, ...] | None] = [None] * len(table.rows)
    if table.has_fields("x5"):
        for row, points in enumerate(np.transpose([table.parse_numbers(name) for name in _LANDMARK_FIELDS])):
            if not np.isnan(points).all():
                if not np.ptp(points.reshape(5, 2), axis=0).min() > 0:
                    raise table.make_error(row, f"x1, y1 to x5, y5 must be 5 distinct points, got {points}.")
                landmarks[row] = tuple(points.tolist())
    return landmarks
