import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pyproj import Geod

from keras_vlad.data.geo.projection import convert_to_ecef


@given(st.floats(-90, 90), st.floats(-180, 180), st.floats(0, 360), st.floats(0, 10_000))
@example(-16.8, 179.99995, 90, 10)
@example(89.99999, 0, 0, 10)
def test_ecef_distance_matches_geodesic(latitude, longitude, azimuth, meters):
    other = Geod(ellps="WGS84").fwd(longitude, latitude, azimuth, meters)[1::-1]
    a, b = convert_to_ecef(np.array([(latitude, longitude), other]))
    assert np.linalg.norm(a - b) == pytest.approx(meters, abs=0.002)
