import numpy as np
import pytest
from scipy.io import loadmat, savemat
from scipy.spatial.distance import pdist

from keras_vlad.core.errors import InputError
from keras_vlad.data import places


def test_gsv_cities(write_images):
    stems = ["Boston_0000001_2015_07_370_42.3_-71.0_a_b", "Boston_0000001_2019_01_010_42.3_-71.0_c"]
    directory = write_images(
        *(f"Images/Boston/{stem}.JPG" for stem in stems),
        "Images/Rome/Rome_0000001_2015_07_005_41.9_12.5_d.jpg",
    )
    (directory / "Dataframes").mkdir()
    (directory / "Dataframes/Boston.csv").write_text("place_id,year,month,northdeg,city_id,lat,lon,panoid\n")
    dataset = places(directory)
    assert (pdist(dataset.positions) <= 25).tolist() == [True, False, False]
    assert (dataset.headings.tolist(), dataset.dates.tolist()) == ([10, 10, 5], [201507, 201901, 201507])


@pytest.mark.parametrize("name", ["pitts30k_test", "tokyo247", "tokyoTM_val"])
def test_real_dbstruct_files(real_data, name):
    path = real_data / f"formats/dbstruct/{name}.mat"
    dataset, struct = places(path), loadmat(path)["dbStruct"][0, 0]
    np.testing.assert_array_equal(dataset.positions[dataset.database, :2], struct["utmDb"].T)
    np.testing.assert_array_equal(dataset.positions[dataset.queries, :2], struct["utmQ"].T)
    ground_truth = dataset.get_ground_truth()
    assert (ground_truth.panoramas is not None, ground_truth.dates is not None) == (
        "247" in name,
        "TM" in name,
    )
    if ground_truth.panoramas is not None:
        panoramas = {
            (ground_truth.panoramas[index], dataset.photos[index].name[:22]) for index in dataset.database
        }
        assert len(panoramas) == 75_984 // 12


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("pitts30k_val", ["000/a.jpg", "queries_real/000/a.jpg"]),
        ("tokyo247", ["images/000/a.png", "queries/000/a.jpg"]),
    ],
)
def test_dbstruct_image_paths_are_resolved(write_images, name, files):
    directory = write_images(*files)
    (directory / "datasets").mkdir()
    names, value = np.array([["000/a.jpg"]], object), np.ones((2, 1))
    struct = {"dbImageFns": names, "utmDb": value, "qImageFns": names, "utmQ": value, "posDistThr": 7}
    savemat(path := directory / f"datasets/{name}.mat", {"dbStruct": struct})
    assert places(path).photos == places(directory).photos == [directory / file for file in files]
    assert (places(path).get_ground_truth().radius, places(path).get_ground_truth(9).radius) == (7, 9)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="corrupt"):
        places(path)
