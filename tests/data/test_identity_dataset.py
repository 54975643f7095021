import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.data import identities
from keras_vlad.media.image_loading import load_image

LANDMARKS = "2 2 6 2 4 4 2 6 6 6"


def test_directory_per_person(write_images):
    faces = identities(write_images("Val/1.jpg", "Al B/1.jpg", "Al B/2019/2.jpg", "cover.jpg"))
    assert (faces.names, faces.labels.tolist()) == (["Al B", "Val"], [0, 0, 1])
    subset = faces.drop_indices([0, 1])
    assert (subset.names, subset.labels.tolist(), subset.members) == (["Val"], [0], faces.members[2:])


@pytest.mark.parametrize(
    "names", [["a.jpg"], ["train/a/1.jpg", "val/b/1.jpg"], ["database/1.jpg", "queries/1.jpg"]]
)
def test_rejects_directories_without_identity_labels(write_images, names):
    with pytest.raises(InputError, match=r"for each person|Pass one"):
        identities(write_images(*names))


def test_table_with_tracks_quality_and_landmarks(write_images):
    directory = write_images("1.jpg", "2.jpg", "3.jpg", "4.jpg")
    (directory / "faces.csv").write_text(
        "path,person,track,quality,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5\n"
        f"1.jpg,bo,v,0.5,{LANDMARKS.replace(' ', ',')}\n2.jpg,bo,v,1\n3.jpg,al,v,2\n4.jpg,bo,,3\n"
    )
    faces = identities(directory)
    assert (faces.labels.tolist(), faces.quality.tolist()) == ([1, 1, 0, 1], [0.5, 1, 2, 3])
    assert faces.tracks[0] == faces.tracks[1] and len(set(faces.tracks)) == 3
    assert [load_image(image).shape[0] for image in faces.members] == [112, 8, 8, 8]


def test_vectors_from_arrays_and_npz(tmp_path):
    arrays = {"labels": [70, 3, 70], "tracks": ["v", "w", "v"], "quality": [1, 2, 3]}
    np.savez(tmp_path / "faces.npz", vectors=np.eye(3), **arrays)
    for faces in (identities(np.eye(3), **arrays), identities(tmp_path / "faces.npz")):
        assert (faces.members.dtype, faces.names, faces.labels.tolist()) == (
            np.float32,
            ["3", "70"],
            [1, 0, 1],
        )
        assert faces.tracks[0] == faces.tracks[2] != faces.tracks[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(3),), "`labels` needs one value for each of 3"),
        ((np.eye(3), [1, 2]), r"Received: shape \(2,\)"),
        ((np.ones(3), [1, 2, 3]), r"\(faces, dim\)"),
        (([[1, 2], [np.nan, 1]], [1, 2]), "Row 1"),
    ],
)
def test_rejects_invalid_arrays(arguments, message):
    with pytest.raises(InputError, match=message):
        identities(*arguments)


def test_rejects_pickled_and_corrupt_files(tmp_path):
    np.savez(tmp_path / "pickled.npz", vectors=np.eye(2), labels=np.array(["a", None]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:100])
    np.save(tmp_path / "bare.npy", np.eye(2))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"numpy\.savez"):
            identities(path)
