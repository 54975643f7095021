"""Face detection through the index and the CLI."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from keras_vlad import Index
from tests.runtime.stored import FACE_MODEL


@pytest.fixture
def gallery_directory(real_data, tmp_path):
    """Indexes two people, deletes the detector's source file, and writes `both.png` with both faces."""
    directories = sorted((real_data / "faces/val_uncropped").iterdir())[:2]
    for directory in directories:
        shutil.copytree(directory, tmp_path / "people" / directory.name, copy_function=shutil.copyfile)
    detector = shutil.copyfile(real_data / "models/yunet_s_dynamic.onnx", tmp_path / "yunet.onnx")
    Index.build(FACE_MODEL, tmp_path / "people", tmp_path / "index", detector=detector)
    detector.unlink()
    center_crops = [
        np.asarray(Image.open(min(directory.iterdir())))[40:210, 55:195] for directory in directories
    ]
    Image.fromarray(np.hstack(center_crops)).save(tmp_path / "both.png")
    return tmp_path / "index"


def test_search_reports_each_face_and_no_face(cli, gallery_directory, tmp_path):
    Image.linear_gradient("L").resize((400, 300)).save(tmp_path / "sky.png")
    queries = tmp_path / "both.png", tmp_path / "sky.png"
    result = cli("search", gallery_directory, *queries, "--json", "--report", tmp_path / "page.html")
    left, right, sky = map(json.loads, result.stdout.splitlines())
    assert left["box"][0] + left["box"][2] < 140 < right["box"][0]
    assert (sky["verdict"], sky["matches"]) == ("no_face", [])


def test_renaming_a_person_preserves_face_boxes(gallery_directory, tmp_path, captured_logs):
    expected_boxes = {tuple(record["box"]) for record in Index.open(gallery_directory).store.iter_records()}
    min((tmp_path / "people").iterdir()).rename(tmp_path / "people/Ada")
    captured_logs()
    records = list(Index.build(FACE_MODEL, tmp_path / "people", gallery_directory).store.iter_records())
    assert (
        "3 unchanged; 4 updated without embedding" in captured_logs()
        and {tuple(record["box"]) for record in records} == expected_boxes
    )
    assert "Ada" in {record["person"] for record in records}
    cropped = Index.build(FACE_MODEL, tmp_path / "people", gallery_directory, cropped=True)
    assert len(cropped) == 8 and not any("box" in record for record in cropped.store.iter_records())
