from datetime import UTC

import gpxpy
import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.data.geo.gpx import read_gpx_points

GPX = """
<?xml version="1.0"?>
<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1">
<metadata><time>2020-01-01T00:00:00Z</time></metadata>
<wpt lat="9" lon="9"><time>2021-01-01T00:00:00Z</time></wpt>
<trk><trkseg>
<trkpt lat="51.5" lon="-0.1"><time>2024-05-01T12:00:00.25Z</time></trkpt>
<trkpt lat="51.6" lon="-0.2"/>
<trkpt lat="51.7" lon="-0.3"><time>2024-05-01T14:00:02+02:00</time>
<extensions><time>2022-01-01T00:00:00Z</time></extensions></trkpt>
</trkseg></trk><trk><trkseg>
<trkpt lat="-33" lon="151"><time>2024-05-01T12:00:09</time></trkpt>
</trkseg></trk></gpx>"""


def test_gpx_points_equal_gpxpy(tmp_path):
    (path := tmp_path / "a.gpx").write_text(GPX)
    expected = [
        (point.time.replace(tzinfo=point.time.tzinfo or UTC).timestamp(), point.latitude, point.longitude, i)
        for point, i, _, _ in gpxpy.parse(GPX.strip()).walk()
        if point.time
    ]
    assert len(expected) == 3
    np.testing.assert_array_equal(read_gpx_points(path), expected)
    path.write_text(GPX.replace("<time>", "<fix>3D</fix><sat>7.0</sat><time>\n "))
    np.testing.assert_array_equal(read_gpx_points(path), expected)


@pytest.mark.parametrize("text", ["", GPX[:-20], GPX.replace('lat="51.5"', ""), "<a>" * 200 + "</a>" * 200])
def test_malformed_gpx_is_rejected(tmp_path, text):
    (path := tmp_path / "a.gpx").write_text(text)
    with pytest.raises(InputError, match="not a GPX file"):
        read_gpx_points(path)
