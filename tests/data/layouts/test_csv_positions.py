"""Tables as GIS programs, exiftool, drones and SLAM tools write them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer
from scipy.spatial.distance import pdist

from keras_vlad.core.errors import InputError
from keras_vlad.data import places
from keras_vlad.data.geo.coordinates import parse_angle

EAST, NORTH = Transformer.from_crs(4326, 32719).transform(-33.51, -70.755)
MERCATOR = Transformer.from_crs(4326, 3857).transform(-33.51, -70.755)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("lat,lon", "33.51 S,70.755W"),
        ("lat,lon", "S33.51,West 70.755"),
        ("lat,lon", '"33,51 S","-70,755"'),
        ("lat,lon", '"33°30\'36""S","70°45\'18.0""W"'),
        ("lat,lon", "33º 30.6’ S,-70:45:18"),  # noqa: RUF001
        ("lat,lon", "33d30m36sS,70d 45m 18s W"),
        ("lat,lon", '"33,30.6S","70,45,18W"'),
        ("GPSLatitude,GPSLongitude", '"33 deg 30\' 36.00"" S","70 deg 45\' 18.00"" W"'),
        ("GPSLatitude,GPSLatitudeRef,GPSLongitude,GPSLongitudeRef", "33.51,South,70.755,West"),
        ("GPS:GPSLatitudeRef,GPS:GPSLongitudeRef,GPS:GPSLatitude,GPS:GPSLongitude", "S,W,-33.51,70.755"),
        ("latitude,N/S,longitude,E/W", "33.51,s,70.755,w"),
        ("latitude,dir,longitude,dir", "33.51,S,70.755,W"),
        ("Latitude (°S),Longitude (°W)", "33.51,70.755"),
        ("lat_deg,lat_min,lat_sec,lon_deg,lon_min,lon_sec", "-33,30,36,-70,45,18"),
        ("lat,lon,lat_min,lon_min", "-33.51,-70.755,30.6,45.3"),
        ("latitudeE7,longitudeE7", "-335100000,-707550000"),
        ("lat [rad],long_rad", "{},{}".format(*np.radians([-33.51, -70.755]))),
        ("GPSPosition", '"33 deg 30\' 36.00"" S, 70 deg 45\' 18.00"" W"'),
        ("GPSPosition", "-33.51 -70.755"),
        ("lat_lng", '"-33.51, -70.755"'),
        ("WKT", "POINT Z (-70.755 -33.51 520)"),
        ("X (deg),Y (deg)", "-70.755,-33.51"),
        ("X,Y", "70.755°W,33.51°S"),
        ("X/Longitude,Y/Latitude,Z/Altitude", "-70.755,-33.51,520"),
        ("X,Y,EPSG", "{},{},3857".format(*MERCATOR)),
        ("easting,northing,zone", f"{EAST},{NORTH},19H"),
        ("easting,northing,zone", f"{EAST},{NORTH},19S"),
        ("easting,northing,zone,hemisphere", f"{EAST},{NORTH},19,South"),
    ],
)
def test_coordinate_formats(load_table, header, cells):
    np.testing.assert_allclose(
        load_table(f"path,{header}\na.jpg,{cells}").lat_lon, [[-33.51, -70.755]], atol=1e-7
    )


@given(st.integers(0, 179), st.integers(0, 59), st.integers(0, 5999), st.sampled_from(["", "-"]))
def test_degrees_minutes_and_seconds(degrees, minutes, hundredths, sign):
    expected = float(f"{sign}1") * (degrees * 360_000 + minutes * 6000 + hundredths) / 360_000
    for template in ("{}{}°{:02}'{}\"", "{}{} {} {}", "{}{}:{}:{}", "{}{} deg {}' {}\""):
        assert parse_angle(template.format(sign, degrees, minutes, hundredths / 100)) == (
            pytest.approx(expected),
            "",
        )


@pytest.mark.parametrize(
    ("header", "first", "second", "meters"),
    [
        ("Easting (ft),Northing (ft)", "987000,210000", "987030,210040", 15.24),
        ("x [US ft],y [US ft]", "0,0", "3937,0", 1200),
        ("x_km,y_km", "692.0,5712", "692.3,5712.4", 500),
        ("x (mm),y (mm)", "0,0", "300,400", 0.5),
        ("x,y,units", "0,0,ft", "30,40,ft", 15.24),
        ("x (m),y (m)", "12.345,40.125", "15.345,44.125", 5),
        ("x,y", "0.125,0.333", "3.125,4.333", 5),
        ("POINT_X,POINT_Y,POINT_Z", "692000,5712000,10", "692003,5712004,90", 5),
        ("geometry", "POINT (692000 5712000)", "POINT (692003 5712004)", 5),
        ("x,y,z", "0,0,1", "30,40,2", 50),
        ("x,y,z", "0,0.2,0", "30,0.2,40", 50),
        ("x,y,z", "3980000,-10000,4966000", "3980030,-10040,4966030", 3400**0.5),
        ("tx,ty,tz,qx,qy,qz,qw", "7.125,8.125,0,0,0,0,1", "7.125,11.125,4,0,0,0,1", 5),
        ("pose.position.x,pose.position.y,pose.position.z", "1,0,0", "1,30,40", 50),
        ("p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m]", "4.688,5.786,0.783", "7.688,9.786,0.783", 5),
    ],
)
def test_units_and_poses(load_table, header, first, second, meters):
    assert pdist(load_table(f"path,{header}\na.jpg,{first}\nc.jpg,{second}").positions) == pytest.approx(
        [meters]
    )


@pytest.mark.parametrize(
    ("header", "first", "second", "message"),
    [
        ("X,Y", "-0.1465,51.4982", "2.3522,48.8566", r"degrees or meters.*`longitude`.*`X \(m\)`"),
        ("Easting,Northing", "-0.1465,51.4982", "151.2093,-33.8688", "degrees or meters"),
        ("lat,ns,lon", "33.51,S,70", "33.52,,70", "line 3: the latitude 33.52 could be N or S"),
        ("lat,lon", "33.51 S,70", "-33.52 N,70", "line 3: .* minus sign contradicts hemisphere N"),
        ("lat,lon", "70.1 W,33 S", "70.2 W,33 S", "line 2: .* swapped"),
        ("lat,lon", "33 75 00,70", "33,70", "line 2: the latitude is '33 75 00'"),
        ("WKT", "POINT (1 2)", '"LINESTRING (1 2, 3 4)"', "line 3: .* not one point"),
        ("x,y,crs", "1,2,local", "3,4,local", "line 2: the coordinate system is 'local'"),
    ],
)
def test_rejects_ambiguous_and_invalid_positions(load_table, header, first, second, message):
    with pytest.raises(InputError, match=message):
        load_table(f"path,{header}\na.jpg,{first}\nc.jpg,{second}")


@pytest.mark.parametrize(
    ("column_name", "cells", "degrees"),
    [
        ("heading (rad)", (0, -np.pi / 2), [0, 270]),
        ("heading_rad", (0, np.pi), [0, 180]),
        ("GimbalYawDegree", ("+10.5", -90), [10.5, 270]),
        ("yaw", (0.1, 3.14), [np.nan, np.nan]),
        ("direction", ("left", "right"), [np.nan, np.nan]),
    ],
)
def test_headings(load_table, captured_logs, column_name, cells, degrees):
    dataset = load_table("path,x,y,{}\na.jpg,0,0,{}\nc.jpg,5,0,{}".format(column_name, *cells))
    np.testing.assert_allclose(dataset.headings, degrees)
    assert ("not used" in captured_logs()) == np.isnan(degrees).all()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("exiftool.csv", "SourceFile,Directory,FileName,GPSLatitude,GPSLongitude\nday/a.jpg,day,a.jpg,1,2"),
        ("day/exiftool.csv", "SourceFile,GPSLatitude,GPSLongitude\nday/a.jpg,1,2"),
        ("day/metashape.csv", "# CoordinateSystem: WGS 84\n#Label,X/Longitude,Y/Latitude\na.jpg,2,1"),
        ("day/qgis.csv", "photo,filename,longitude,latitude\n./a.jpg,a,2,1"),
        ("day/list.txt", "# image lat lon\n# one drive\na.jpg  1 2"),
    ],
)
def test_path_column_is_detected(write_images, name, text):
    directory = write_images("day/a.jpg")
    (directory / name).write_text(text)
    dataset = places(directory / name)
    assert (dataset.photos[0].resolve(), dataset.lat_lon.tolist()) == (directory / "day/a.jpg", [[1, 2]])
