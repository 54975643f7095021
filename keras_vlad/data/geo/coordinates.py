"""Parses and validates latitudes, longitudes and UTM zones. Invalid values raise `ValueError`."""

import math
import re
from contextlib import suppress

type GpsFix = tuple[float, float] | tuple[None, None]

_HEMISPHERE = r"north|south|east|west|[nsew]"
_SEPARATOR = r"(?:degrees|deg|min|sec|[dm°º˚'\N{PRIME}\N{RIGHT SINGLE QUOTATION MARK}\"″”:,\s])"
_ANGLE = re.compile(
    rf"(?P<prefix>{_HEMISPHERE})?\s*(?P<sign>[-+]?)(?P<parts>(?:\d+{_SEPARATOR}+){{0,2}}\d*\.?\d+)"
    rf"{_SEPARATOR}*(?P<suffix>{_HEMISPHERE})?"
)
_BAND_S_NORTHINGS = (3_530_000, 4_440_000)  # UTM latitude band S spans 32°N to 40°N.


def parse_angle(text: str) -> tuple[float, str]:
    """Parses `-0.1465`, `51,4982 N` or `51 deg 29' 53.58" N` into degrees and a hemisphere letter or `""`."""
    with suppress(ValueError):
        if math.isfinite(degrees := float(text)):
            return degrees, ""
    text = re.sub(r"(?<=\dm)([ \d.,]+)s", r"\1", text).lower().replace("\N{MINUS SIGN}", "-").strip()
    if "." not in text and text.count(",") == 1:
        text = text.replace(",", ".")
    match = _ANGLE.fullmatch(text)
    parts = list(map(float, re.findall(r"[\d.]+", match["parts"]))) if match else []
    if not match or max(parts[1:], default=0) > 60 or (match["prefix"] and match["suffix"]):
        raise ValueError("Expected degrees, such as -0.1465, 0.1465 W or 0°08'47.6\"W.")
    degrees = sum(part / 60**index for index, part in enumerate(parts))
    hemisphere = (match["prefix"] or match["suffix"] or "")[:1].upper()
    return -degrees if match["sign"] == "-" else degrees, hemisphere


def apply_hemisphere(degrees: float, hemisphere: str, allowed: str) -> float:
    """Makes `degrees` negative in hemisphere S or W. `allowed` is "NS" for latitude, "EW" for longitude."""
    if hemisphere not in allowed:
        raise ValueError(f"Expected hemisphere {' or '.join(allowed)}, got {hemisphere}. Are they swapped?")
    if hemisphere == allowed[0] and degrees < 0:
        raise ValueError(f"The minus sign contradicts hemisphere {hemisphere}. Remove one of them.")
    return -abs(degrees) if hemisphere == allowed[1] else degrees


def validate_gps_fix(latitude: float, longitude: float) -> GpsFix:
    """Returns the range-checked pair, or `(None, None)` for NaN and (0, 0), which mean no fix."""
    if math.isnan(latitude + longitude) or latitude == longitude == 0:
        return None, None
    if abs(latitude) > 90 or abs(longitude) > 180:
        may_be_swapped = abs(longitude) <= 90 and abs(latitude) <= 180
        raise ValueError(
            f"latitude {latitude:.8g} and longitude {longitude:.8g} are out of range (±90 and ±180 degrees). "
            + ("Are they swapped?" if may_be_swapped else "For meters, use `easting` and `northing`.")
        )
    return latitude, longitude


def parse_utm_zone(text: str, northing: float) -> int | None:
    """Parses `30U` or `56 south` into a zone number, negative in the south. Empty `text` gives `None`."""
    if not text:
        return None
    match = re.fullmatch(r"(\d\d?) ?([C-X]?) ?(NORTH|SOUTH)?", text.upper())
    if not match or not 1 <= int(match[1]) <= 60:
        raise ValueError(f"the UTM zone is {text!r}. Expected a number in [1, 60] and a band, as in 30U.")
    number, band, hemisphere = match.groups()
    s_means_south = band == "S" and not _BAND_S_NORTHINGS[0] < northing < _BAND_S_NORTHINGS[1]
    return -int(number) if hemisphere == "SOUTH" or "C" <= band < "N" or s_means_south else int(number)
