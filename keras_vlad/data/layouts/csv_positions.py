"""Parses the position columns of a table, as GIS programs, exiftool, drones and SLAM tools write them."""

import math
import re
from dataclasses import replace

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.data.geo.coordinates import apply_hemisphere, parse_angle
from keras_vlad.data.tabular.header import (
    DEGREES_PER_UNIT,
    METERS_PER_UNIT,
    get_bracketed_words,
    normalize_column_name,
    parse_unit,
)
from keras_vlad.data.tabular.reader import Table


def _expand_aliases(stems: str, patterns: str) -> list[str]:
    """Substitutes each of `stems` for the `*` in each of `patterns`. Both are space-separated."""
    return [pattern.replace("*", stem) for pattern in patterns.split() for stem in stems.split()]


_LONGITUDE_STEMS = "longitude lon lng long"
_DEGREE_PATTERNS = "* gps* decimal* *wgs84 wgs84* exif* osd*"
_AXIS_PATTERNS = (
    "* utm* *utm point* *coord *coordinate coord* t* p* pos* position* "
    "pose* poseposition* fieldposeposition* fieldposeposeposition* prsr* translation*"
)
POSITION_ALIASES = {
    "latitude": [*_expand_aliases("latitude lat", _DEGREE_PATTERNS), "ylatitude", "ylat"],
    "longitude": [*_expand_aliases(_LONGITUDE_STEMS, _DEGREE_PATTERNS), "xlongitude", "xlon", "xlong"],
    "latitude minutes": _expand_aliases("latitude lat", "*min *minutes"),
    "latitude seconds": _expand_aliases("latitude lat", "*sec *seconds"),
    "longitude minutes": _expand_aliases(_LONGITUDE_STEMS, "*min *minutes"),
    "longitude seconds": _expand_aliases(_LONGITUDE_STEMS, "*sec *seconds"),
    "easting": _expand_aliases("easting east", "* utm* x*") + _expand_aliases("x", _AXIS_PATTERNS),
    "northing": _expand_aliases("northing north", "* utm* y*") + _expand_aliases("y", _AXIS_PATTERNS),
    "z": _expand_aliases("z", _AXIS_PATTERNS),
    "pair": ["gpsposition", "gpscoordinates", "latlon", "latlng", "latlong", "latitudelongitude"],
    "point": ["wkt", "wktgeom", "geometry", "geom", "thegeom"],
    "crs": ["crs", "epsg", "srid"],
    "unit": ["unit", "units"],
}

_HEMISPHERES = {"latitude": ("north", "south"), "longitude": ("east", "west")}
_WKT_POINT = re.compile(r"(?:SRID=\d+;)?POINT ?Z?M? ?\(\s*(\S+)\s+([^\s)]+).*\)", re.IGNORECASE)
_LAT_LON_PAIR = re.compile(r"(.+?[NS])[,; ]+(\d.+)|([^,]+),([^,]+?)(?:,[^,]*)?|(\S+) (\S+)")
_MIN_LAND_DEGREES = 3.0  # There is no land within this many degrees of (0, 0).


def parse_positions(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(rows, 2)` latitudes and longitudes, and `(rows, 3)` meters. Missing values are NaN."""
    lat_lon, meters = np.full((len(table.rows), 2), np.nan), np.full((len(table.rows), 3), np.nan)
    if table.has_fields("pair") and not table.has_fields("latitude"):
        table = _split_column(table, "pair", _LAT_LON_PAIR, "latitude", "longitude")
    if table.has_fields("latitude", "longitude"):
        lat_lon = _parse_lat_lon(table)
    has_xy = table.has_fields("easting", "northing")
    if np.nan_to_num(lat_lon).any() or not (has_xy or table.has_fields("point")):
        return lat_lon, meters
    if not has_xy:
        table = _split_column(table, "point", _WKT_POINT, "easting", "northing")
    x_name, y_name = table.get_column_name("easting"), table.get_column_name("northing")
    unit, x_cells = parse_unit(x_name), table.get_cells("easting")
    if unit in DEGREES_PER_UNIT or any(re.search(r"°|deg|\d.*[NSEW]$", cell) for cell in x_cells):
        table = table.assign_field("longitude", table.column_indices["easting"])
        return _parse_lat_lon(table.assign_field("latitude", table.column_indices["northing"])), meters
    points = np.c_[table.parse_numbers("easting"), table.parse_numbers("northing")]
    if table.has_fields("crs"):
        return _transform_to_wgs84(table, points), meters
    if not unit and not table.has_fields("unit") and _could_be_degrees(table, points):
        if not has_xy:  # WKT has the longitude first.
            return points[:, ::-1], meters
        raise InputError(
            f"{table.path}: `{x_name}` and `{y_name}` could be degrees or meters. For degrees, name the "
            f"columns `longitude` and `latitude`. For meters, name them `{x_name} (m)` and `{y_name} (m)`."
        )
    meters[:, :2] = points * np.c_[_get_unit_scale(table, "easting"), _get_unit_scale(table, "northing")]
    if table.has_fields("z") and "east" not in normalize_column_name(x_name):
        meters[:, 2] = table.parse_numbers("z") * _get_unit_scale(table, "z")
    return lat_lon, meters


def _split_column(table: Table, field: str, pattern: re.Pattern[str], first: str, second: str) -> Table:
    """Returns a copy with the two coordinates in `field` appended as the fields `first` and `second`."""
    rows, column_count = [], len(table.column_names)
    for row, cell in enumerate(table.get_cells(field)):
        match = pattern.fullmatch(cell)
        if not match and cell and "EMPTY" not in cell.upper():
            raise table.make_error(row, f"`{table.get_column_name(field)}` is not one point: {cell[:60]!r}.")
        coordinates = [group.strip() for group in match.groups() if group] if match else ["", ""]
        rows.append(table.rows[row][:column_count] + coordinates)
    table = replace(table, column_names=[*table.column_names, first, second], rows=rows)
    return table.assign_field(first, column_count).assign_field(second, column_count + 1)


def _parse_lat_lon(table: Table) -> np.ndarray:
    return np.c_[_parse_angles(table, "latitude"), _parse_angles(table, "longitude")]


def _parse_angles(table: Table, field: str) -> np.ndarray:
    """Parses the `latitude` or `longitude` field into signed degrees."""
    allowed = "".join(name[0] for name in _HEMISPHERES[field]).upper()
    scale = DEGREES_PER_UNIT.get(parse_unit(table.get_column_name(field)) or "", 1)
    fractions = np.nan_to_num(table.parse_numbers(f"{field} minutes") / 60)
    fractions += np.nan_to_num(table.parse_numbers(f"{field} seconds") / 3600)
    cells, hemispheres = table.get_cells(field), _find_hemispheres(table, field)
    angles = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        try:
            degrees, hemisphere = parse_angle(cell) if cell else (math.nan, "")
            if hemisphere and hemispheres[row] not in ("", hemisphere):
                raise ValueError(f"Another column has hemisphere {hemispheres[row]}. Remove one of them.")
            hemispheres[row] = hemisphere or hemispheres[row]
            if degrees % 1 == 0:  # Minutes and seconds may be in separate columns.
                degrees += math.copysign(fractions[row], degrees)
            angles[row] = apply_hemisphere(degrees * scale, hemispheres[row], allowed)
        except ValueError as error:
            raise table.make_error(row, f"the {field} is {cell!r}. {error}") from error
    is_unmarked = (angles > 0) & (np.array(hemispheres) == "")
    if allowed[1] in hemispheres and is_unmarked.any():
        row = int(is_unmarked.argmax())
        raise table.make_error(row, f"the {field} {cells[row]} could be {' or '.join(allowed)}. Add which.")
    return angles


def _find_hemispheres(table: Table, field: str) -> list[str]:
    """Returns each row's hemisphere letter, from a separate column or the column name, or else `""`."""
    letters = {spelling: name[0].upper() for name in _HEMISPHERES[field] for spelling in (name, name[0])}
    name_pattern = f"{field[:3]}|lng|hemi|^(ns|ew|we|northsouth|eastwest)"
    for index, column_name in enumerate(table.column_names):
        is_adjacent = index == table.column_indices[field] + 1 and index not in table.column_indices.values()
        if is_adjacent or re.search(name_pattern, normalize_column_name(column_name)):
            cells = [cell.lower() for cell in table.assign_field(field, index).get_cells(field)]
            if any(cells) and set(cells) <= {*letters, ""}:
                return [letters.get(cell, "") for cell in cells]
    in_name = [letters[word] for word in get_bracketed_words(table.get_column_name(field)) if word in letters]
    return [in_name[0] if in_name in (["S"], ["W"]) else ""] * len(table.rows)


def _could_be_degrees(table: Table, points: np.ndarray) -> bool:
    """Returns whether unitless `points` may be degrees, as opposed to robot poses or a floor plan."""
    points = points[np.isfinite(points).all(axis=1) & points.any(axis=1)]
    names = map(normalize_column_name, table.column_names)
    if not len(points) or any(re.search("^q[wx]$|orientation[wx]$", name) for name in names):
        return False
    magnitude = np.abs(points).max(axis=0)
    in_range = magnitude.max() <= 180 and 0 < magnitude.min() <= 90
    may_be_on_land = np.abs(points).max(axis=1).min() > _MIN_LAND_DEGREES
    is_precise = (points.round(2) != points).any()
    is_compact = (points.round() != points).any() and np.ptp(points, axis=0).max() < 25
    return bool(in_range and may_be_on_land and (is_precise or is_compact))


def _get_unit_scale(table: Table, field: str) -> np.ndarray:
    """Returns the meters per unit of `field` for each row."""
    column_name = table.get_column_name(field)
    unit = parse_unit(column_name) or parse_unit(table.get_column_name("easting"))
    if not unit and get_bracketed_words(column_name) and not re.search(r"\d|utm|grid", column_name.lower()):
        log_warning(f"{table.path}: `{column_name}` has no known unit, so it is read as meters.")
    units = [unit or normalize_column_name(cell) for cell in table.get_cells("unit")]
    return np.array([METERS_PER_UNIT.get(name, 1) for name in units], float)


def _transform_to_wgs84(table: Table, points: np.ndarray) -> np.ndarray:
    """Transforms `points` from the coordinate systems in the `crs` field to latitudes and longitudes."""
    from pyproj import Transformer
    from pyproj.exceptions import ProjError

    lat_lon, crs_cells = np.full(points.shape, np.nan), np.array(table.get_cells("crs"))
    is_known = np.isfinite(points).all(axis=1)
    for crs in np.unique(crs_cells[is_known]).tolist():
        rows = np.flatnonzero(is_known & (crs_cells == crs))
        try:
            transformer = Transformer.from_crs(crs, 4326, always_xy=True)
        except ProjError as error:
            message = f"the coordinate system is {crs!r}. Expected a code, such as EPSG:32630."
            raise table.make_error(rows[0], message) from error
        lat_lon[rows, 1], lat_lon[rows, 0] = transformer.transform(*points[rows].T.tolist())
    return lat_lon
