import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_vlad
from keras_vlad import Encoder, Index, KerasVladError
from keras_vlad.workflows.embed import embed_folder
from tests.runtime.stored import FLOAT16_MODEL, IMAGES, PLACE_MODEL
from tests.streets import render_view, save_image

HEAVY_MODULES = ["keras", "tensorflow", "faiss", "scipy", "sklearn", "cv2", "jinja2", "onnx", "filelock"]


def build_tiny_model(name):
    keras.utils.set_random_seed(0)
    backbone = keras.Sequential(
        [keras.Input((None, None, 3)), keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(16, 8, 8)]
    )
    return keras_vlad.zoo.build(name, backbone=backbone, clusters=4, image_size=(32, 32))


def test_search_uses_bundled_export_without_heavy_imports(image_paths, tmp_path):
    model = build_tiny_model("netvlad")
    model.adapt(tmp_path / "images")
    model.save(tmp_path / "city.keras")
    for _ in range(2):
        Index.build(tmp_path / "city.keras", tmp_path / "images", tmp_path / "index")
    (tmp_path / "city.keras").unlink()
    block_imports = f"sys.modules.update(dict.fromkeys({HEAVY_MODULES}))"
    script = f"import sys, keras_vlad.cli; {block_imports}; keras_vlad.cli.main()"
    command = [sys.executable, "-c", script, "search", tmp_path / "index", image_paths[2], "--json"]
    line = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    vectors = model.embed(image_paths)
    cosines = dict(zip(map(str, image_paths), vectors @ vectors[2], strict=True))
    actual = {match["path"]: match["score"] for match in line["matches"] + line["rejected"]}
    assert len(actual) == 5 and actual == pytest.approx({path: cosines[path] for path in actual}, abs=1e-4)
    assert line["matches"][0]["path"] == str(image_paths[2]) and line["verdict"] == "match"


def test_set_model_labels_people_and_pools_subdirectories(tmp_path, captured_logs):
    directory = tmp_path / "people"
    sets = [
        [
            save_image(directory / f"p{person_index}/{step}.png", render_view(person_index, step))
            for step in range(3)
        ]
        for person_index in range(6)
    ]
    model = build_tiny_model("ghostvlad")
    model.adapt(keras_vlad.data.identities(directory))
    (directory / "p1/broken.png").write_text("broken")

    index = Index.build(model, directory, tmp_path / "index")
    assert len(index) == 18 and index.search(sets[4][1]).matches[0].person == "p4"
    pooled = Index.build(index.model, directory, tmp_path / "pooled", sets=True)
    for query in (sets[2], directory / "p2"):
        match = pooled.search(query).matches[0]
        assert (match.person, match.path, match.score) == (
            "p2",
            str(directory / "p2"),
            pytest.approx(1, abs=1e-4),
        )

    assert embed_folder(index.model, directory, tmp_path / "sets.npy") == [
        f"p{person_index}" for person_index in range(6)
    ]
    np.testing.assert_allclose(np.load(tmp_path / "sets.npy"), model.embed_sets(sets), atol=1e-3)
    assert "broken.png" in captured_logs()


def test_channel_order_is_stored(tmp_path):
    index = Index(Encoder(PLACE_MODEL, bgr=True))
    index.add(list(IMAGES[..., ::-1]))
    index.save(tmp_path)
    actual = Index.open(tmp_path).embed(list(IMAGES[..., ::-1]))
    np.testing.assert_allclose(actual, Encoder(PLACE_MODEL).embed(IMAGES), atol=1e-5)


def test_bundled_model_is_unaffected_by_later_export(tmp_path):
    shutil.copy(PLACE_MODEL, tmp_path / "city.onnx")
    index, encoder = Index(tmp_path / "city.onnx"), Encoder(tmp_path / "city.onnx")
    index.add(list(IMAGES))
    shutil.copy(FLOAT16_MODEL, tmp_path / "city.onnx")
    index.save(tmp_path / "map")
    assert (tmp_path / "map/model.onnx").read_bytes() == PLACE_MODEL.read_bytes()
    with pytest.raises(KerasVladError, match="was replaced"):
        Index(encoder)
