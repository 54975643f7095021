import numpy as np
import pytest
from scipy.spatial.distance import cdist

from keras_vlad.core.errors import InputError
from keras_vlad.data import places
from keras_vlad.data.reader import read_items

CITIES = {"train_val/cph": 12.5, "train_val/london": -0.1, "train_val/paris": 2.3, "test/miami": None}


@pytest.fixture
def msls(write_images):
    """Four images per role, the last a panorama. Cities share UTM coordinates, in different zones."""
    for city, longitude in CITIES.items():
        for role in ("database", "query"):
            keys = [f"-{role[0]}_{3 - n}" for n in range(4)]
            root = write_images(*(f"{city}/{role}/images/{key}.jpg" for key in keys))
            tables = {
                "seq_info": ("sequence_key,frame_number", "{city}{role},{n}"),
                "raw": ("lon,lat,ca,captured_at,pano", "{longitude},50.00{n},{n}.5,2018-05-01,{pano}"),
                "postprocessed": ("easting,northing,night", "340000.0,{north},False"),
            }
            for name, (header, template) in list(tables.items())[: 3 if longitude else 1]:
                fields = {"city": city, "role": role, "longitude": longitude}
                rows = [
                    f"{n},{key}," + template.format(n=n, north=6e6 + 111 * n, pano=n == 3, **fields)
                    for n, key in enumerate(keys)
                ]
                (root / city / role / f"{name}.csv").write_text("\n".join([f",key,{header}", *rows]))
    return root


def test_single_city(msls):
    city = msls / "train_val/london"
    for dataset in (places(city), places(city / "database", city / "query")):
        assert [dataset.photos[index].stem for index in dataset.queries] == ["-q_3", "-q_2", "-q_1"]
        assert dataset.positions[:3, 1].tolist() == [6e6, 6e6 + 111, 6e6 + 222]
        assert dataset.headings[:3].tolist() == [0.5, 1.5, 2.5]
        assert (set(dataset.dates), len(set(dataset.sequences))) == ({20180501}, 2)


@pytest.mark.parametrize("directory", ["", "train_val"])
def test_cities_do_not_overlap_and_split_uses_official_validation(msls, directory):
    dataset = places(msls / directory)
    matches = cdist(dataset.positions[dataset.queries], dataset.positions[dataset.database]) <= 25
    np.testing.assert_array_equal(matches, np.eye(9))
    cities = [{image.parts[-4] for image in subset.photos} for subset in dataset.split()]
    assert cities == [{"london", "paris"}, {"cph"}]


def test_test_city_supports_indexing_but_not_evaluation(msls):
    with pytest.raises(InputError, match="only for the cities in train_val"):
        places(msls / "test/miami")
    assert [item.frame for item in read_items(msls / "test/miami/database")] == [3, 2, 1, 0]
