"""Export of the matched positions of a sequence as a GPX or GeoJSON route."""

import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

from gpxpy.gpx import GPX, GPXTrack, GPXTrackPoint, GPXTrackSegment

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.core.output_guard import GENERATOR_MARKER, REPORT, OutputKind, write_output
from keras_vlad.index.index import Index
from keras_vlad.index.search.results import Match, SearchResult
from keras_vlad.media.video import is_video, read_timeline

ROUTE = OutputKind("a route", (".gpx", ".geojson", ".json"), REPORT.is_generated)

_Segment = tuple[str | None, list[tuple[Match, float | None]]]
"""The path of the query video, and the best match and the time of each of consecutive queries."""


def write_route(index: Index, results: Iterable[SearchResult], path: StrPath) -> int:
    """Writes the position of each result's best match to a `.gpx` or `.geojson` file, and returns the count.

    `index` must have latitudes and longitudes. `results` are in sequence order, and are consumed only after
    `path` and `index` are validated. A segment ends at each query without a match, and with each video.
    """
    with write_output(path, ROUTE) as temporary_path:
        if not any("latitude" in record for record in index.store.iter_records()):
            raise InputError(
                "A route needs an index with latitudes and longitudes, and this index has none. "
                "Build it from geotagged images, or from a video with --track."
            )
        segments = list(_split_segments(results))
        serialize = _to_gpx if Path(path).suffix.lower() == ".gpx" else _to_geojson
        temporary_path.write_text(serialize(segments), "utf-8")
    if not segments:
        log_warning(f"No query matched an entry with a position, so the route in {path} is empty.")
    return sum(len(points) for _, points in segments)


def _split_segments(results: Iterable[SearchResult]) -> Iterator[_Segment]:
    def get_segment_key(result: SearchResult) -> tuple[str | None, bool]:
        has_position = bool(result.matches) and result.matches[0].latitude is not None
        return result.query if is_video(result.query) else None, has_position

    for (video, has_position), group in groupby(results, get_segment_key):
        if has_position:
            yield video, [(result.matches[0], result.item.time) for result in group]


def _to_gpx(segments: list[_Segment]) -> str:
    document, track = GPX(), GPXTrack()
    document.creator, document.tracks = GENERATOR_MARKER, [track]
    for video, points in segments:
        start = read_timeline(video).recording_start if video else None
        track.segments.append(GPXTrackSegment())
        for match, offset in points:
            time = None if start is None or offset is None else datetime.fromtimestamp(start + offset, UTC)
            track.segments[-1].points.append(GPXTrackPoint(match.latitude, match.longitude, time=time))
    return document.to_xml()


def _to_geojson(segments: list[_Segment]) -> str:
    features = []
    for video, points in segments:
        matches, times = zip(*points, strict=True)
        line = [[match.longitude, match.latitude] for match in matches]
        geometry_type, coordinates = ("LineString", line) if len(line) > 1 else ("Point", line[0])
        geometry = {"type": geometry_type, "coordinates": coordinates}
        properties = {"video": video, "times": times, "confidences": [match.confidence for match in matches]}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    collection = {"type": "FeatureCollection", "generator": GENERATOR_MARKER, "features": features}
    return json.dumps(collection) + "\n"
