"""Reads Mapillary Street-Level Sequences (MSLS) as distributed: `train_val/<city>/{database,query}`."""

import math
from pathlib import Path
from typing import Any

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.data.item import Item, Role
from keras_vlad.data.sources import SourceListing, warn_skipped
from keras_vlad.data.tabular.dates import parse_date_column
from keras_vlad.data.tabular.reader import read_table

_VALIDATION_CITIES = ("cph", "sf")
_NUMERIC_ALIASES = {
    "latitude": ("lat",),
    "longitude": ("lon",),
    "easting": ("easting",),
    "northing": ("northing",),
    "heading": ("ca",),
}
_ALIASES = _NUMERIC_ALIASES | {
    "key": ("key",),
    "pano": ("pano",),
    "date": ("capturedat",),
    "sequence": ("sequencekey",),
    "frame": ("framenumber",),
}


def find_msls_directories(root: Path) -> list[Path]:
    """Returns the MSLS `database` and `query` directories in `root`: one of them, a city, or all of MSLS."""
    for cities in ([root], sorted(root.glob("train_val/*/")), sorted(root.glob("*/"))):
        candidates = (city / role for city in cities for role in ("database", "query"))
        if directories := list(filter(_is_msls_directory, candidates)):
            return directories
    return [root] if _is_msls_directory(root) else []


def read_msls(sources: list[list[Path]], *, strict: bool) -> SourceListing:
    """Reads the MSLS directories of one source, or of a database and its queries.

    With `strict`, the images must have positions, and panoramas are skipped.
    """
    directories = [directory for source in sources for directory in source]
    is_single_city = len({directory.resolve().parent for directory in directories}) == 1
    query_directories = sources[1] if len(sources) == 2 else [d for d in directories if d.name == "query"]
    items, panorama_count = [], 0
    for directory in directories:
        role: Role = "query" if directory in query_directories else "database"
        records = _read_records(directory, use_utm=is_single_city)
        if strict and not any("latitude" in record or "easting" in record for record in records):
            raise InputError(f"{directory} has no positions. MSLS has them only for the cities in train_val.")
        for record in records:
            if record.pop("pano", False) and strict:
                panorama_count += 1
            else:
                items.append(Item(role=role, **record))
    if panorama_count:
        log_info(f"Skipped {panorama_count:,} panoramas, as the MSLS protocol does.")
    held_out = tuple(directory for directory in directories if directory.parent.name in _VALIDATION_CITIES)
    has_training_cities = len(held_out) < len(directories)
    return SourceListing(items, {"validation_directories": held_out if has_training_cities else ()})


def _is_msls_directory(directory: Path) -> bool:
    tables = (directory / name for name in ("seq_info.csv", "postprocessed.csv"))
    return (directory / "images").is_dir() and any(table.exists() for table in tables)


def _read_records(directory: Path, *, use_utm: bool) -> list[dict[str, Any]]:
    """Merges the tables of `directory`. Their UTM coordinates have no zone, so they suit only one city."""
    image_paths = {path.stem: str(path) for path in (directory / "images").glob("[!.]*")}
    records: dict[str, dict[str, Any]] = {}
    for name in ("raw", "seq_info", "postprocessed") if use_utm else ("raw", "seq_info"):
        if (path := directory / f"{name}.csv").exists():
            for key, values in _read_msls_table(path).items():
                records.setdefault(key, {}).update(values)
    warn_skipped([key for key in records if key not in image_paths], f"are missing from {directory}")
    return [record | {"path": image_paths[key]} for key, record in records.items() if key in image_paths]


def _read_msls_table(path: Path) -> dict[str, dict[str, Any]]:
    """Returns the fields of each row, keyed by image key."""
    table = read_table(path, _ALIASES, required=["key"])
    columns: dict[str, list] = {
        field: [None if math.isnan(number) else number for number in table.parse_numbers(field).tolist()]
        for field in filter(table.has_fields, _NUMERIC_ALIASES)
    }
    if table.has_fields("date"):
        columns["taken"] = parse_date_column(table)
    if table.has_fields("pano"):
        columns["pano"] = [cell.lower() == "true" for cell in table.get_cells("pano")]
    if table.has_fields("sequence", "frame"):
        columns["sequence"] = table.get_required_cells("sequence")
        columns["frame"] = table.parse_numbers("frame", required=True).astype(int).tolist()
    keys = table.get_required_cells("key")
    return {key: {field: cells[row] for field, cells in columns.items()} for row, key in enumerate(keys)}
