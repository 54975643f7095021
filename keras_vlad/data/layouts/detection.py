"""Detects whether a place dataset is defined by tables or directories, and whether it has a query split."""

from dataclasses import replace
from pathlib import Path

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.data.geo.geotags import fill_missing_positions
from keras_vlad.data.item import Item, Role
from keras_vlad.data.layouts.directory import LAYOUTS, detect_layouts, read_all_metadata, read_directories
from keras_vlad.data.layouts.place_csv import is_place_table, read_place_table
from keras_vlad.data.sources import (
    DATABASE_NAMES,
    QUERY_NAMES,
    ImageDirectory,
    format_paths,
    list_files_by_suffix,
    reject_split_parent,
    require_single_path,
    warn_skipped,
)
from keras_vlad.data.tabular.header import TABLE_SUFFIXES, normalize_column_name
from keras_vlad.data.tabular.reader import Table
from keras_vlad.media.video import is_video

type _Source = Path | ImageDirectory

_ROLES: tuple[Role, ...] = ("database", "query")


def read_places(
    sources: list[_Source], layout: str | None, image_root: Path | None, *, strict: bool
) -> list[Item]:
    """Reads one source, or a database and its queries. See `read_source` for the options."""
    if len(sources) == 1 and isinstance(sources[0], ImageDirectory):
        sources = _find_query_split(sources[0], layout, strict) or sources
    results = [_read_tables(source, layout, image_root, strict) for source in sources]
    directories = [result for result in results if isinstance(result, ImageDirectory)]
    if directories and (strict or layout):
        directory_items = iter(read_directories(directories, layout))
    else:
        directory_items = map(read_all_metadata, directories)
    splits = [next(directory_items) if isinstance(result, ImageDirectory) else result for result in results]
    splits += directory_items  # One directory of aligned sequences yields both a database and queries.
    if len(splits) == 1:
        return splits[0]
    return [replace(item, role=role) for role, split in zip(_ROLES, splits, strict=True) for item in split]


def find_place_tables(directory: Path) -> list[Path]:
    """Returns the place tables directly in `directory`."""
    return list(filter(is_place_table, list_files_by_suffix(directory, TABLE_SUFFIXES)))


def _find_query_split(directory: ImageDirectory, layout: str | None, strict: bool) -> list[_Source]:
    """Returns the database and query tables or subdirectories of `directory`, or `[]` if it is unsplit."""
    tables = [] if layout else find_place_tables(directory.path)
    if strict and not tables:
        reject_split_parent(directory.path)
    paths = tables or sorted(directory.path.glob("*/"))
    database = [path for path in paths if path.stem.lower() in DATABASE_NAMES]
    queries = [path for path in paths if path.stem.lower() in QUERY_NAMES]
    if not (database and queries) or (not strict and len(database) + len(queries) > 2):
        return []
    paths = [require_single_path(database), require_single_path(queries)]
    sources = [directory.get_subdirectory(path) if path.is_dir() else path for path in paths]
    included = {file for source in sources if isinstance(source, ImageDirectory) for file in source.files}
    if strict and included and included < set(directory.files):
        warn_skipped([file for file in directory.files if file not in included], "are in neither split")
    return sources


def _read_tables(
    source: _Source, layout: str | None, image_root: Path | None, strict: bool
) -> list[Item] | ImageDirectory:
    """Reads a table, or the tables in a directory. A directory without tables is returned unchanged."""
    if isinstance(source, Path):
        _, items = read_place_table(source, image_root, strict=strict)
    elif layout:
        return source
    elif find_place_tables(source.path):
        items = _read_directory_table(source, image_root, strict)
    elif (children := source.get_subdirectories()) and all(find_place_tables(c.path) for c in children):
        items = [item for child in children for item in _read_directory_table(child, image_root, strict)]
        if strict and len(children) > 1 and any(item.easting is not None and not item.zone for item in items):
            raise InputError(
                f"Each subdirectory of {source.path} has a table in meters, which could be on one map or on "
                "several. For one map, merge the tables. Otherwise pass one subdirectory."
            )
    else:
        return source
    return items if strict else fill_missing_positions(items)


def _read_directory_table(directory: ImageDirectory, image_root: Path | None, strict: bool) -> list[Item]:
    """Reads the only table in `directory`, and warns about the files that it does not list."""
    path = require_single_path(find_place_tables(directory.path))
    table, items = read_place_table(path, image_root, strict=strict)
    unlisted = sorted(set(directory.files) - set(directory.match_files(items)))
    if items and directory.files:
        is_partial = sum(not is_video(file) for file in unlisted) > len(items)
        _check_table_conflicts(table, items, directory, is_partial=is_partial, strict=strict)
    if unlisted:
        effect = "They are skipped" if strict else "Their own tags and subdirectories are used"
        log_warning(f"{path} omits {len(unlisted):,} of the images: {format_paths(unlisted)}. {effect}.")
    return items


def _check_table_conflicts(
    table: Table, items: list[Item], directory: ImageDirectory, *, is_partial: bool, strict: bool
) -> None:
    """Raises or warns if a possibly unrelated table would override the layout of its directory."""
    is_georeferenced = any(item.latitude is not None or item.zone for item in items)
    layouts = detect_layouts([directory]) if is_partial or not is_georeferenced else []
    hides_positions = not is_georeferenced and bool({"names", "gps"} & set(layouts))
    has_generic_labels = normalize_column_name(table.get_column_name("place")) == "label"
    has_only_labels = has_generic_labels and not any(item.has_position for item in items)
    regroups = has_only_labels and directory.conflicts_with_labels(items, [item.place for item in items])
    if strict and layouts and (is_partial or regroups or (has_only_labels and hides_positions)):
        choices = " or ".join(f"as {LAYOUTS[layout]} (layout={layout!r})" for layout in layouts)
        raise InputError(
            f"{directory.path} could be read by its table {table.path.name}, or {choices}. Pass the table "
            "instead of the directory, or select a `layout` (--layout)."
        )
    if hides_positions or regroups:
        conflict = "the images have their own positions" if hides_positions else "the subdirectories differ"
        log_warning(f"Locations are read from {table.path}, although {conflict}.")
