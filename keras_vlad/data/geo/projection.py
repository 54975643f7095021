"""Converts geographic and UTM coordinates to Cartesian positions in meters."""

from collections.abc import Sequence

import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.data.item import Item

_EQUATORIAL_RADIUS = 6_378_137.0  # WGS 84, the datum of GPS.
_ECCENTRICITY_SQUARED = 6.69437999014e-3
_MAX_ALTITUDE_METERS = 10_000.0
_MAX_LOCAL_METERS = 100_000.0  # Larger coordinates come from a map projection, not from a robot's odometry.


def get_metric_positions(items: Sequence[Item]) -> np.ndarray:
    """Returns `(n, 3)` positions whose Euclidean distances are in meters. Every item must have a position.

    Coordinates within one UTM zone stay planar, as benchmarks measure them. Altitude is ignored.
    """
    meters = np.array([(item.easting, item.northing, item.z or 0) for item in items], float).reshape(-1, 3)
    if np.isfinite(meters).all() and len({item.zone for item in items} - {None}) <= 1:
        if len(items) and _is_z_altitude(meters):
            meters[:, 2] = 0
        return meters
    lat_lon = get_lat_lon(items)
    if not (is_known := np.isfinite(lat_lon).all(axis=1)).all():
        raise InputError(
            f"{items[int(is_known.argmin())].path} has an easting and northing but no valid UTM zone, so its "
            "distance to the other images is unknown. Add a `zone` column, or give all positions in degrees."
        )
    return convert_to_ecef(lat_lon)


def get_lat_lon(items: Sequence[Item]) -> np.ndarray:
    """Returns `(n, 2)` latitudes and longitudes, from UTM for items with a `zone`. NaN if unknown."""
    lat_lon = np.array([(item.latitude, item.longitude) for item in items], float).reshape(-1, 2)
    zones = np.array([item.zone or 0 for item in items])
    for zone in np.unique(zones[zones != 0]):
        from pyproj import Proj

        indices = np.flatnonzero(zones == zone).tolist()
        projection = Proj(proj="utm", zone=abs(int(zone)), south=bool(zone < 0), ellps="WGS84")
        eastings, northings = [items[i].easting for i in indices], [items[i].northing for i in indices]
        lat_lon[indices, 1], lat_lon[indices, 0] = projection(eastings, northings, inverse=True)
    return lat_lon


def convert_to_ecef(lat_lon: np.ndarray) -> np.ndarray:
    """Converts `(n, 2)` degrees to `(n, 3)` Earth-centered, Earth-fixed meters at sea level.

    The result is continuous across UTM zones, the antimeridian and the poles. Up to 10 km, the Euclidean
    distance is within 2 mm of the geodesic distance.
    """
    latitude, longitude = np.radians(np.asarray(lat_lon, np.float64)).T
    radius = _EQUATORIAL_RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    axis_distance, z = radius * np.cos(latitude), radius * (1 - _ECCENTRICITY_SQUARED) * np.sin(latitude)
    return np.stack([axis_distance * np.cos(longitude), axis_distance * np.sin(longitude), z], axis=-1)


def _is_z_altitude(meters: np.ndarray) -> bool:
    """Returns `True` in a map projection, or if z varies least. In a camera frame, z points forward."""
    magnitude, extent = np.abs(meters).max(axis=0), np.ptp(meters, axis=0)
    is_projected = magnitude.max() > _MAX_LOCAL_METERS
    return magnitude[2] < _MAX_ALTITUDE_METERS and (is_projected or extent[2] == extent.min())
