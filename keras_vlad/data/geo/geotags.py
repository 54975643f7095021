"""Reads positions, headings and dates from `@` file names, EXIF and XMP."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.limits import XMP_BYTES, check_file_size, check_limit
from keras_vlad.core.log import log_warning
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.data.geo import coordinates
from keras_vlad.data.item import Item
from keras_vlad.data.sources import format_paths
from keras_vlad.data.tabular.dates import parse_datetime
from keras_vlad.media.formats import read_metadata
from keras_vlad.media.video import is_video

_AT_NAME = re.compile(r"[^@]*@(-?[\d.]+@-?[\d.]+|@@[^@]*@[^@]*@-?[\d.]+@-?[\d.]+)@")
_HEADING_TAGS = ("gpsimgdirection", "gimbalyawdegree", "poseheadingdegrees", "flightyawdegree", "yaw")
_DATE_TAGS = ("datetimeoriginal", "datetimedigitized", "datecreated", "createdate", "gpsdatestamp")


def has_at_name(path: Path) -> bool:
    """Returns whether the file name encodes a position in `@`-separated fields."""
    return bool(_AT_NAME.match(path.name))


def parse_at_name(path: Path) -> Item:
    """Parses `@east@north@zone@band@lat@lon@pano@tile@heading@pitch@roll@height@time@note@.jpg`."""
    if not has_at_name(path):
        return Item(str(path))
    fields = path.name.split("@")[1:-1] + [""] * 13
    easting, northing, zone, band, latitude, longitude = fields[:6]
    try:
        fix = coordinates.validate_gps_fix(float(latitude or "nan"), float(longitude or "nan"))
        has_zone = easting and zone.strip("0")
        return Item(
            str(path),
            latitude=fix[0],
            longitude=fix[1],
            easting=float(easting) if easting else None,
            northing=float(northing) if easting else None,
            zone=coordinates.parse_utm_zone(zone + band, float(northing)) if has_zone else None,
            heading=float(fields[8]) if fields[8] else None,
            taken=_parse_first_valid(partial(parse_datetime, day_numbers=True), [fields[12]]),
        )
    except ValueError as error:
        raise InputError(f"Invalid `@` file name {path}: {error}") from error


def read_geotags(paths: Sequence[Path], *, use_names: bool = False, quiet: bool = False) -> list[Item]:
    """Reads each image's GPS fix, heading and date. With `use_names`, an `@` file name overrides the tags.

    An invalid fix gives no position and, unless `quiet`, a warning.
    """
    items: list[Item] = []
    paths_by_error: dict[str, list[Path]] = {}
    with create_progress_bar("Reading GPS", len(paths)) as progress:
        for path in paths:
            try:
                items.append(parse_at_name(path) if use_names and has_at_name(path) else _read_tags(path))
            except ValueError as error:
                items.append(Item(str(path)))
                if not quiet and not isinstance(error, ImageError):  # Extraction reports corrupt images.
                    paths_by_error.setdefault(str(error), []).append(path)
            progress.update()
    for message, failed_paths in paths_by_error.items():
        log_warning(f"The position of {format_paths(failed_paths)} is not used. {message}")
    return items


def fill_missing_positions(items: list[Item]) -> list[Item]:
    """Completes each item that has no position from its image's `@` name or tags."""
    paths = sorted({Path(str(item.path)) for item in items if not item.has_position})
    geotags = read_geotags(paths, use_names=True)
    records = {tags.path: record for tags in geotags if len(record := tags.to_record()) > 1}
    return [
        Item.from_record(records[item.path] | item.to_record())
        if item.path in records and not item.has_position
        else item
        for item in items
    ]


def check_geotags(path: Path) -> None:
    """Raises `InputError` if the image has invalid GPS tags."""
    try:
        with suppress(ImageError):
            _read_tags(path)
    except ValueError as error:
        raise InputError(f"Invalid GPS tags in {path}. {error}") from error


def _read_tags(path: Path) -> Item:
    if is_video(path):
        return Item(str(path))
    exif, xmp_packet = read_metadata(path)
    check_limit(f"The XMP packet of {path}", len(xmp_packet), XMP_BYTES)
    tag_sets = [{name.lower(): value for name, value in exif.items()}, _parse_xmp(xmp_packet)]
    if "gpslatitude" not in tag_sets[0] | tag_sets[1]:
        sidecars = (path.with_name(f"{name}.xmp") for name in (path.name, path.stem))
        for sidecar in filter(Path.is_file, sidecars):
            check_file_size(sidecar, XMP_BYTES)
            tag_sets.append(_parse_xmp(sidecar.read_bytes()))
    fix = _find_gps_fix(tag_sets)
    headings = [str(tags[name]) for name in _HEADING_TAGS for tags in tag_sets if name in tags]
    dates = [str(tags[name]) for name in _DATE_TAGS for tags in tag_sets if name in tags]
    heading = _parse_first_valid(lambda text: float(Fraction(text)) % 360, headings)
    return Item(str(path), *fix, heading=heading, taken=_parse_first_valid(parse_datetime, dates))


def _find_gps_fix(tag_sets: list[dict[str, Any]]) -> coordinates.GpsFix:
    """Returns the first valid fix. If there are only invalid ones, raises the first error."""
    first_error = None
    for tags in tag_sets:
        if tags.get("gpsstatus") == "V":  # Void: the receiver had lost its fix.
            return None, None
        try:
            latitude = _parse_coordinate(tags, "gpslatitude", "NS")
            fix = coordinates.validate_gps_fix(latitude, _parse_coordinate(tags, "gpslongitude", "EW"))
            if fix[0] is not None:
                return fix
        except ValueError as error:
            first_error = first_error or error
    if first_error:
        raise first_error
    return None, None


def _parse_coordinate(tags: dict[str, Any], name: str, hemispheres: str) -> float:
    value = tags.get(name, math.nan)
    if isinstance(value, str):
        degrees, hemisphere = coordinates.parse_angle(value) if value else (math.nan, "")
    else:  # Degrees, minutes and seconds. Some cameras write 0/0 for unused parts.
        first, *rest = map(float, value if isinstance(value, tuple) else [value])
        parts = [first, *(0 if math.isnan(part) else part for part in rest)]
        magnitude = sum(abs(part) * 60.0**-index for index, part in enumerate(parts))
        degrees, hemisphere = math.copysign(magnitude, first), ""
    hemisphere = hemisphere or str(tags.get(f"{name}ref", ""))[:1].upper()
    is_signed_decimal = isinstance(value, str) and re.fullmatch(r"[-+\d.]+", value)  # As in drones' XMP.
    if degrees > 0 and not hemisphere and not is_signed_decimal:
        raise ValueError(
            f"The GPS tags have no hemisphere ({' or '.join(hemispheres)}). "
            "Add GPSLatitudeRef and GPSLongitudeRef, for example with exiftool."
        )
    return coordinates.apply_hemisphere(degrees, hemisphere, hemispheres)


def _parse_xmp(packet: bytes) -> dict[str, str]:
    """Returns the attributes and elements of an XMP packet, keyed by lowercase name."""
    tags = {}
    with suppress(ElementTree.ParseError, LookupError):
        for element in ElementTree.fromstring(packet.strip(b"\0 \r\n")).iter():
            for name, value in (*element.attrib.items(), (element.tag, element.text or "")):
                name = name.rpartition("}")[2].lower().replace("longtitude", "longitude")  # DJI's spelling.
                text = value.strip()
                has_hemisphere = text.endswith(("N", "S", "E", "W"))  # As in 51,29.893N.
                tags[name] = text.replace(",", " ") if has_hemisphere else text
    return tags


def _parse_first_valid[T](parse: Callable[[str], T | None], texts: list[str]) -> T | None:
    for text in texts:
        with suppress(ValueError, ZeroDivisionError):
            if (value := parse(text)) is not None:
                return value
    return None
