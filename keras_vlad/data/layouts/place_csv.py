"""Reads a table of images with positions or place labels."""

import math
import os
from pathlib import Path

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.data.geo.coordinates import GpsFix, parse_utm_zone, validate_gps_fix
from keras_vlad.data.item import Item, Role
from keras_vlad.data.layouts.csv_positions import POSITION_ALIASES, parse_positions
from keras_vlad.data.sources import DATABASE_NAMES, QUERY_NAMES
from keras_vlad.data.tabular.dates import parse_date_column
from keras_vlad.data.tabular.header import DEGREES_PER_UNIT, PATH_ALIASES, normalize_column_name, parse_unit
from keras_vlad.data.tabular.reader import Table, detect_fields, read_table
from keras_vlad.media.video import is_video

_ALIASES = POSITION_ALIASES | {
    "path": (*PATH_ALIASES, "name", "label"),
    "zone": ("zone", "utmzone", "zonenumber"),
    "band": ("band", "zoneletter"),
    "hemisphere": ("hemisphere", "utmhemisphere"),
    "place": ("place", "placeid", "label"),
    "heading": (
        *("heading", "bearing", "compass", "compassangle", "compassheading", "gpsimgdirection", "azimuth"),
        *("gimbalyaw", "gimbalheading", "yaw", "flightyaw", "direction"),
    ),
    "date": (
        *("date", "datetime", "timestamp", "capturedat", "datetimeoriginal", "createdate", "gpsdatetime"),
        *("taken", "datetaken", "capturetime", "capturedate", "time"),
    ),
    "sequence": ("sequence", "sequenceid", "sequencekey", "seq"),
    "role": ("role", "split", "set", "subset"),
}
_ROLES: dict[str, Role] = dict.fromkeys(DATABASE_NAMES, "database")
_ROLES |= dict.fromkeys(QUERY_NAMES, "query")


def is_place_table(path: Path) -> bool:
    """Returns whether a file's header has a path column and a position or place column."""
    fields = detect_fields(path, _ALIASES)
    return "path" in fields and bool(fields & {"latitude", "easting", "pair", "point", "place"})


def read_place_table(path: Path, image_root: Path | None, *, strict: bool) -> tuple[Table, list[Item]]:
    """Returns the table and an item per row. With `strict`, it must have rows and not mix dataset splits."""
    table = read_table(path, _ALIASES, required=["path"], allow_empty=not strict)
    position_fields = (("latitude", "longitude"), ("easting", "northing"), ("pair",), ("point",))
    has_positions = any(table.has_fields(*fields) for fields in position_fields)
    if not has_positions and table.column_indices.keys() & {"place", "latitude", "longitude"} != {"place"}:
        raise InputError(
            f"{path} needs `latitude` and `longitude`, `easting` and `northing`, or `place`. "
            f"Found: {', '.join(sorted(table.column_indices, key=table.column_indices.__getitem__))}."
        )
    lat_lon, meters = parse_positions(table)
    fixes, zones = _validate_fixes(table, lat_lon), _parse_zones(table, meters)
    points = [[None if math.isnan(x + y + v) else v for v in (x, y, z)] for x, y, z in meters.tolist()]
    image_paths = table.resolve_image_paths(image_root)
    labels = table.get_cells("place") if has_positions else table.get_labels("place")
    headings, dates = _parse_headings(table), parse_date_column(table)
    roles, frame_times = _parse_roles(table, image_paths, strict), _parse_frame_times(table, image_paths)
    sequences, extra_cells = table.get_cells("sequence"), table.get_extra_cells()
    first_rows: dict[object, int] = {}
    for row, image_path in enumerate(image_paths):  # An image that is listed twice would retrieve itself.
        first_row = first_rows.setdefault((os.path.normpath(image_path), frame_times[row], roles[row]), row)
        if first_row != row:
            raise table.make_error(row, f"{image_path} is already on line {table.line_numbers[first_row]}.")
    return table, [
        Item(
            image_path,
            latitude=fixes[row][0],
            longitude=fixes[row][1],
            easting=points[row][0],
            northing=points[row][1],
            z=points[row][2],
            zone=zones[row],
            place=labels[row] or None,
            heading=headings[row],
            taken=dates[row],
            time=frame_times[row],
            sequence=sequences[row] or None,
            role=roles[row],
            columns=extra_cells[row],
        )
        for row, image_path in enumerate(image_paths)
    ]


def _parse_headings(table: Table) -> list[float | None]:
    """Parses the `heading` field into degrees. An invalid or ambiguous column is ignored with a warning."""
    name = table.get_column_name("heading")
    try:
        values = table.parse_numbers("heading")
    except InputError as error:
        log_warning(f"{error} `{name}` is not used.")
        return [None] * len(table.rows)
    known, unit = values[np.isfinite(values)], parse_unit(name)
    if not unit and (known % 1).any() and np.abs(known).max() <= 6.3 and np.ptp(known) > 0:
        log_warning(
            f"{table.path}: `{name}` could be degrees or radians, so it is not used. "
            f"Name it `{name} (deg)` or `{name} (rad)`."
        )
        return [None] * len(table.rows)
    values *= DEGREES_PER_UNIT.get(unit or "", 1)
    return [None if math.isnan(value) else value % 360 for value in values.tolist()]


def _parse_frame_times(table: Table, paths: list[str]) -> list[float | None]:
    """Returns the `time` column as an offset in seconds for video rows, and `None` for other rows."""
    names = map(normalize_column_name, table.column_names)
    time_columns = [index for index, name in enumerate(names) if name in ("time", "seconds")]
    if not time_columns or not any(map(is_video, paths)):
        return [None] * len(paths)
    times = table.assign_field("time", time_columns[0]).parse_numbers("time").tolist()
    return [time if is_video(path) and time >= 0 else None for path, time in zip(paths, times, strict=True)]


def _validate_fixes(table: Table, lat_lon: np.ndarray) -> list[GpsFix]:
    fixes = []
    for row, pair in enumerate(lat_lon.tolist()):
        try:
            fixes.append(validate_gps_fix(*pair))
        except ValueError as error:
            raise table.make_error(row, str(error)) from error
    # A swapped pair may be in range. It is then far from the median, and close to it when swapped back.
    if known := [fix for fix in fixes if fix[0] is not None]:
        median = np.quantile(np.array(known), 0.5, axis=0, method="lower")
        is_outlier = np.abs(lat_lon - median).max(axis=1) > 2
        if (is_swapped := is_outlier & (np.abs(lat_lon[:, ::-1] - median).max(axis=1) < 0.5)).any():
            row = int(is_swapped.argmax())
            raise table.make_error(row, f"the coordinates {fixes[row]} are swapped relative to other rows.")
    return fixes


def _parse_zones(table: Table, meters: np.ndarray) -> list[int | None]:
    zones = []
    columns = zip(*map(table.get_cells, ("zone", "band", "hemisphere")), meters[:, 1].tolist(), strict=True)
    for row, (zone, band, hemisphere, northing) in enumerate(columns):
        text = zone and zone + band + (" south" if hemisphere.upper().startswith("S") else "")
        try:
            zones.append(None if math.isnan(northing) else parse_utm_zone(text, northing))
        except ValueError as error:
            raise table.make_error(row, str(error)) from error
    return zones


def _parse_roles(table: Table, paths: list[str], strict: bool) -> list[Role | None]:
    """Returns each row's role, from the `role` field or else from the name of the image's directory."""
    cells = table.get_cells("role")
    for names in (cells, [Path(path).parent.name for path in paths]):
        roles = [_ROLES.get(name.lower()) for name in names]
        if set(roles) == {"database", "query"}:
            return roles
        if strict and len(set(cells)) > 1:
            raise InputError(
                f"{table.path} splits its images into {', '.join(map(repr, sorted(set(cells))[:6]))}. Only "
                "`database` and `query` are supported: give training and validation a table each."
            )
    return [None] * len(paths)
