"""Detects a table's header line and delimiter, and maps column names to fields and units."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TextIO

type ColumnAliases = Mapping[str, Sequence[str]]
"""The accepted column names of each field, normalized and in order of preference."""

TABLE_SUFFIXES = (".csv", ".tsv")
PATH_ALIASES = (
    *("path", "filepath", "imagepath", "imgpath", "photopath", "filename", "file", "sourcefile"),
    *("imagename", "imagefile", "image", "img", "photo"),
)
METERS_PER_UNIT: dict[str, float] = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), 1),
    **dict.fromkeys(("km", "kilometre", "kilometres", "kilometer", "kilometers"), 1000),
    **dict.fromkeys(("cm", "centimetres", "centimeters"), 0.01),
    **dict.fromkeys(("mm", "millimetres", "millimeters"), 0.001),
    **dict.fromkeys(("ft", "foot", "feet"), 0.3048),
    **dict.fromkeys(("usft", "ftus", "usfeet", "ussurveyfeet", "ussurveyfoot"), 1200 / 3937),
    **dict.fromkeys(("inch", "inches"), 0.0254),
    **dict.fromkeys(("yd", "yards"), 0.9144),
    **dict.fromkeys(("mi", "miles"), 1609.344),
}
DEGREES_PER_UNIT: dict[str, float] = {
    **dict.fromkeys(("deg", "degree", "degrees", "dd", "dms"), 1),
    **dict.fromkeys(("rad", "radian", "radians"), 180 / math.pi),
    "e7": 1e-7,
}

_HEADER_SEARCH_LINES = 30
_BRACKETS = re.compile(r"\(.*\)|\[.*\]")
_UNIT = "|".join([*METERS_PER_UNIT, *DEGREES_PER_UNIT])


class TableHeader(NamedTuple):
    """A header's 0-based line index, delimiter and column names, and the column index of each field."""

    line_index: int
    delimiter: str
    column_names: list[str]
    column_indices: dict[str, int]


def find_header(file: TextIO, aliases: ColumnAliases) -> TableHeader:
    """Returns the header for the line and delimiter that match the most fields of `aliases`."""
    lines = [file.readline(2**16).lstrip("# ") for _ in range(_HEADER_SEARCH_LINES)]
    best = TableHeader(0, ",", [], {})
    for delimiter in ",;\t|" if file.name.lower().endswith(TABLE_SUFFIXES) else ",;\t| ":
        for line_index, line in enumerate(lines):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if len(column_indices := _match_columns(cells, aliases)) > len(best.column_indices):
                best = TableHeader(line_index, delimiter, [cell.strip() for cell in cells], column_indices)
    return best


def normalize_column_name(column_name: str) -> str:
    """Lowercases `column_name`, and removes bracketed text and all but letters and digits."""
    return re.sub(r"[\W_]", "", _BRACKETS.sub("", column_name.lower()))


def get_bracketed_words(column_name: str) -> list[str]:
    """Returns the lowercase words inside the brackets of `column_name`."""
    return re.findall(r"[^\W_]+", " ".join(_BRACKETS.findall(column_name.lower().replace("°", " deg "))))


def parse_unit(column_name: str) -> str | None:
    """Returns the unit in a column name such as `Easting (ft)`, `x_km` or `yaw [rad]`, or `None`."""
    words, name = get_bracketed_words(column_name), normalize_column_name(column_name)
    if unit := next((word for word in ("".join(words), *words) if re.fullmatch(_UNIT, word)), None):
        return unit
    suffix = re.fullmatch(rf".+?({_UNIT})", name)
    return suffix[1] if suffix and not name.endswith("utm") else None


def _match_columns(column_names: list[str], aliases: ColumnAliases) -> dict[str, int]:
    """Returns the column index of each field that is present. A column matches at most one field."""
    index_by_name: dict[str, int] = {}
    for index, column_name in enumerate(column_names):
        # exiftool may prefix a group, as in GPS:GPSLatitude.
        name = normalize_column_name(re.sub(r"^\w+:(?=\w)", "", column_name))
        index_by_name.setdefault(name, index)
        index_by_name.setdefault(re.sub(rf"(?<=.)(in)?({_UNIT})$", "", name), index)
    column_indices: dict[str, int] = {}
    for field, names in aliases.items():
        candidates = [index_by_name[name] for name in names if name in index_by_name]
        if unused := [index for index in candidates if index not in column_indices.values()]:
            column_indices[field] = unused[0]
    return column_indices
