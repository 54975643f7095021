from pathlib import Path

import numpy as np
import pytest

from keras_vlad.core.errors import InputError
from keras_vlad.data import identities, templates
from keras_vlad.media.image_loading import load_image

LANDMARKS = "2 2 6 2 4 4 2 6 6 6"


@pytest.fixture
def ijb(write_images):
    directory = write_images(*(f"loose_crop/{n}.jpg" for n in range(1, 6)))
    lists = {
        "face_tid_mid.txt": "1.jpg 30 1\n2.jpg 7 2\n3.jpg 30 1\n4.jpg 12 3\n5.jpg 9 4\n",
        "name_5pts_score.txt": "".join(f"{n}.jpg {LANDMARKS} 0.99\n" for n in range(1, 6)),
        "template_pair_label.txt": "7 30 1\n9 30 0\n",
        "1N_gallery_G1.csv": "TEMPLATE_ID,SUBJECT_ID,FILENAME\n7,100,a\n7,100,b\n",
        "1N_gallery_G2.csv": "TEMPLATE_ID,SUBJECT_ID,FILENAME\n9,200,c\n",
        "1N_probe_mixed.csv": "TEMPLATE_ID,SUBJECT_ID,FILENAME\n30,100,d\n12,200,e\n",
    }
    (directory / "meta").mkdir()
    for name, text in lists.items():
        (directory / f"meta/ijbc_{name}").write_text(text)
    return directory


def test_ijb_lists(ijb):
    result = templates(ijb)
    assert [[Path(face).name for face in faces] for faces in result.sets] == [
        ["2.jpg"],
        ["5.jpg"],
        ["4.jpg"],
        ["1.jpg", "3.jpg"],
    ]
    assert (result.pairs.tolist(), result.is_genuine.tolist(), result.tracks[3]) == (
        [[0, 3], [1, 3]],
        [True, False],
        ["1", "1"],
    )
    assert result.person_ids.tolist() == [100, 200, 200, 100]
    assert [indices.tolist() for indices in (*result.galleries, result.probes)] == [[0], [1], [2, 3]]
    assert load_image(result.sets[0][0]).shape == (112, 112, 3)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("template_pair_label.txt", "7 31 1\n", "template 31"),
        ("template_pair_label.txt", "7 30 1\n9 3", "0-or-1"),
        ("face_tid_mid.txt", "1.jpg 30 1\n2.jpg 7", "line 2"),
        ("name_5pts_score.txt", f"1.jpg {LANDMARKS} 1", r"2\.jpg is missing"),
    ],
)
def test_rejects_corrupt_ijb_lists(ijb, name, text, message):
    (ijb / f"meta/ijbc_{name}").write_text(text)
    with pytest.raises(InputError, match=message):
        templates(ijb)


def test_real_ijb_and_lfw_lists(real_data, tmp_path):
    result = templates(real_data / "faces/val_templates")
    assert (len(result.sets), len(result.pairs), result.is_genuine.sum()) == (513, 131_328, 414)
    lfw = templates(real_data / "formats/lfw_pairs.txt", images=tmp_path)
    assert np.bincount(lfw.folds, lfw.is_genuine).tolist() == [300] * 10
    assert [lfw.sets[index] for index in lfw.pairs[-1]] == [
        [tmp_path / "Slobodan_Milosevic/Slobodan_Milosevic_0002.jpg"],
        [tmp_path / "Sok_An/Sok_An_0001.jpg"],
    ]


def test_templates_from_identities_keep_tracks_together():
    result = templates(identities(np.arange(6)[:, None], list("aaabbc"), tracks=[1, 1, 2, 3, 4, 5]))
    assert [members.ravel().tolist() for members in result.sets] == [[0, 1], [2], [3], [4], [5]]
    assert (len(result.pairs), result.pairs[result.is_genuine].tolist()) == (10, [[0, 1], [2, 3]])
    assert [indices.tolist() for indices in (*result.galleries, result.probes)] == [[0, 4], [2], [1, 3]]
