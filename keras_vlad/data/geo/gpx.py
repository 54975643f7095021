"""A streaming GPX reader, which stores four floats per track point and builds no document tree."""

from array import array
from contextlib import suppress
from datetime import UTC
from pathlib import Path
from xml.parsers import expat

import numpy as np
from gpxpy.gpx import GPXException
from gpxpy.gpxfield import parse_time

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import TRACK_BYTES, check_file_size

_POINT_PATH = ["trk", "trkseg", "trkpt"]
_TIME_PATH = [*_POINT_PATH, "time"]
_MAX_DEPTH = 100
_CHUNK_CHARACTERS = 2**22


def read_gpx_points(path: StrPath) -> np.ndarray:
    """Returns `(points, 4)`: Unix time, latitude, longitude and segment index of each timed track point."""
    check_file_size(path, TRACK_BYTES)
    handler, parser = _PointHandler(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = handler.start_element
    parser.EndElementHandler = handler.end_element
    parser.CharacterDataHandler = handler.append_text
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            parser.Parse(file.read(_CHUNK_CHARACTERS).lstrip())  # Expat rejects whitespace before `<?xml`.
            while chunk := file.read(_CHUNK_CHARACTERS):
                parser.Parse(chunk)
        parser.Parse("", True)
    except OSError as error:
        raise InputError(f"Cannot read the track {path}: {error.strerror}.") from error
    except (expat.ExpatError, ValueError) as error:
        raise InputError(f"{path} is not a GPX file, or is damaged: {error}.") from error
    return np.frombuffer(handler.values).reshape(-1, 4)


class _PointHandler:
    """Expat callbacks that append each track point with a valid time to `values`."""

    def __init__(self) -> None:
        self.values = array("d")
        self._element_stack: list[str] = []
        self._time_chunks: list[str] | None = None
        self._coordinates = (0.0, 0.0)
        self._segment_index = -1

    def start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._element_stack.append(name.rpartition(":")[2])  # Without the namespace prefix.
        element_path = self._element_stack[1:]  # Below the root, <gpx>.
        if element_path == _POINT_PATH:
            if "lat" not in attributes or "lon" not in attributes:
                raise ValueError(f"a <trkpt> requires `lat` and `lon`. Received: {attributes}")
            self._coordinates = float(attributes["lat"]), float(attributes["lon"])
        elif element_path == _TIME_PATH:
            self._time_chunks = []
        elif element_path == ["trk", "trkseg"]:
            self._segment_index += 1
        elif len(element_path) > _MAX_DEPTH:
            raise ValueError(f"elements are nested more than {_MAX_DEPTH} levels deep")

    def append_text(self, text: str) -> None:
        if self._time_chunks is not None:
            self._time_chunks.append(text)

    def end_element(self, name: str) -> None:
        self._element_stack.pop()
        if self._time_chunks is None:
            return
        text, self._time_chunks = "".join(self._time_chunks).strip(), None
        with suppress(GPXException, ValueError):
            if time := parse_time(text):
                timestamp = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
                self.values.extend((timestamp, *self._coordinates, self._segment_index))
