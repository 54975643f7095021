import numpy as np
import pytest
from PIL.TiffImagePlugin import IFDRational

from keras_vlad.core.errors import InputError
from keras_vlad.data import places
from keras_vlad.data.reader import read_items

SANTIAGO = {1: "S", 2: (33.0, 30.0, 36.0), 3: "W", 4: (70.0, 45.0, 18.0)}


def make_xmp(attributes="", elements=""):
    return (
        '<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description '
        'xmlns:exif="http://ns.adobe.com/exif/1.0/" xmlns:dji="http://www.dji.com/drone-dji/1.0/" '
        f'{attributes}>{elements}</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
    ).encode()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.{suffix}", {"tags": SANTIAGO}) for suffix in ("jpg", "png", "webp", "avif")),
        ("a.jpg", {"tags": SANTIAGO | {1: "south", 3: "w"}}),
        ("a.jpg", {"tags": SANTIAGO | {2: (33.0, 30.6, IFDRational(0, 0)), 4: 70.755}}),
        ("a.jpg", {"xmp": make_xmp('exif:GPSLatitude="33,30.6S" exif:GPSLongitude="70,45,18W"')}),
        ("a.jpg", {"xmp": make_xmp('dji:GpsLatitude="-33.51" dji:GpsLongtitude="-70.755"')}),
        ("a.jpg", {"gps": (0, 0), "xmp": make_xmp('dji:GpsLatitude="-33.51" dji:GpsLongitude="-70.755"')}),
        (
            "a.webp",
            {
                "xmp": make_xmp(
                    'exif:GPSLatitude="33,30.6S"', "<exif:GPSLongitude>70,45.3W</exif:GPSLongitude>"
                )
            },
        ),
        ("a.jpg", {"tags": SANTIAGO, "xmp": b"<cut off"}),
    ],
)
def test_exif_and_xmp_position_formats(write_images, name, options):
    np.testing.assert_allclose(places(write_images(name, **options)).lat_lon, [[-33.51, -70.755]])


def test_xmp_sidecar(write_images):
    directory = write_images("a.jpg")
    (directory / "a.jpg.xmp").write_bytes(
        make_xmp(
            'exif:GPSLatitude="33,30S" exif:GPSLongitude="70,45W" exif:DateTimeOriginal="2024-05-01T10:00"'
        )
    )
    (item,) = read_items(directory)
    assert (item.latitude, item.longitude, item.taken) == (-33.5, -70.75, "2024-05-01T10:00:00")


@pytest.mark.parametrize(
    ("attributes", "heading"),
    [
        ('dji:FlightYawDegree="+5.0" dji:GimbalYawDegree="-90.00"', 270),
        ('exif:GPSImgDirection="181/2"', 90.5),
    ],
)
def test_headings_in_xmp(write_images, attributes, heading):
    assert places(write_images("a.jpg", tags=SANTIAGO, xmp=make_xmp(attributes))).headings.tolist() == [
        heading
    ]


def test_missing_hemisphere_is_rejected(write_images, captured_logs):
    directory = write_images("no_hemisphere.jpg", tags={tag: SANTIAGO[tag] for tag in (2, 3, 4)})
    with pytest.raises(InputError, match=r"no_hemisphere\.jpg.*no hemisphere \(N or S\)"):
        places(directory)
    assert [image.name for image in places(write_images("valid.jpg", tags=SANTIAGO)).photos] == ["valid.jpg"]
    assert "no_hemisphere.jpg is not used. The GPS tags have no hemisphere (N or S)" in captured_logs()
