import json
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import Index, KerasVladError
from tests.index.helpers import get_field_values, write_people
from tests.streets import render_view, save_image, write_street

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
FORMAT_1_DIRECTORY = STORED_DIRECTORY / "0.2.0"


@pytest.mark.parametrize(
    ("name", "queries"),
    [("map", [(place_index, 1) for place_index in range(5)]), ("gallery", [(0, 3), (1, 3), (2, 3)])],
)
def test_format_1_search_results_are_unchanged(name, queries):
    index = Index.open(FORMAT_1_DIRECTORY / name)
    for query, expected in zip(
        queries, json.loads((FORMAT_1_DIRECTORY / "answers.json").read_text())[name], strict=True
    ):
        line = index.search(render_view(*query), top=3).to_json()
        for key in ("matches", "rejected") if "verdict" in expected else ("matches",):
            assert [match["path"] for match in line[key]] == [match["path"] for match in expected[key]]
            assert [match["score"] for match in line[key]] == pytest.approx(
                [match["score"] for match in expected[key]], abs=1e-4
            )


@pytest.mark.parametrize("model", ["map/model.onnx", "city.keras"])
def test_format_1_index_updates_from_moved_source(tmp_path, model):
    shutil.copytree(FORMAT_1_DIRECTORY / "map", tmp_path / "map")
    image_paths = [
        *write_street(tmp_path / "images", [1, 2, 3, 7]),
        save_image(tmp_path / "images/hall/a.png", render_view(4)),
    ]
    index = Index.build(FORMAT_1_DIRECTORY / model, tmp_path / "images", tmp_path / "map")
    assert (
        get_field_values(index) == sorted(map(str, image_paths))
        and index.calibration.false_accept_rate == 0.25
    )
    assert index.search(render_view(7)).matches[0].path == str(image_paths[3])


def test_format_1_pooled_index_stays_pooled(tmp_path):
    shutil.copytree(FORMAT_1_DIRECTORY / "gallery", tmp_path / "gallery")
    write_people(tmp_path / "people")
    index = Index.build(FORMAT_1_DIRECTORY / "gallery/model.onnx", tmp_path / "people", tmp_path / "gallery")
    assert get_field_values(index) == [str(tmp_path / f"people/p{person_index}") for person_index in range(3)]


def test_format_1_unmodified_files_are_not_embedded_again(tmp_path, captured_logs):
    image_path = save_image(tmp_path / "images/hall/a.png", render_view(4))
    entry = {"path": str(image_path), "place": "hall"}
    signed_values = [(image_path.stat().st_size, image_path.stat().st_mtime_ns)], entry
    line = json.dumps(
        entry
        | {"source": str(tmp_path / "images"), "stamp": sha256(repr(signed_values).encode()).hexdigest()[:16]}
    )
    directory = shutil.copytree(FORMAT_1_DIRECTORY / "map", tmp_path / "map")
    manifest = json.loads((directory / "index.json").read_text())
    manifest["lengths"] |= {"vectors": 1, "ends": 1, "records": len(line)}
    (directory / "index.json").write_text(json.dumps(manifest))
    (directory / "records-1.bin").write_text(line)
    np.array([len(line)], "<i8").tofile(directory / "ends-1.bin")
    assert get_field_values(Index.build(directory / "model.onnx", tmp_path / "images", directory)) == [
        str(image_path)
    ]
    assert "0 to add" in captured_logs()


def test_incompatible_model_with_same_fingerprint_is_rejected(tmp_path):
    import onnx

    shutil.copytree(FORMAT_1_DIRECTORY / "map", tmp_path / "map")
    write_street(tmp_path / "images", range(2))
    graph = onnx.load(FORMAT_1_DIRECTORY / "map/model.onnx")
    largest = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = (-np.frombuffer(largest.raw_data, np.float32)).tobytes()
    onnx.save(graph, tmp_path / "other.onnx")
    with pytest.raises(KerasVladError, match="another model"):
        Index.build(tmp_path / "other.onnx", tmp_path / "images", tmp_path / "map")


def test_format_1_index_logs_advice_once_and_gains_verification(tmp_path, captured_logs):
    index = Index.open(shutil.copytree(FORMAT_1_DIRECTORY / "map", tmp_path / "map"))
    for _ in range(2):
        index.search(render_view(1))
    assert captured_logs().count("not verified") == 1
    write_street(tmp_path / "images", range(4))
    index = Index.build(FORMAT_1_DIRECTORY / "city.keras", tmp_path / "images", tmp_path / "map")
    assert (
        index.store.local_features.get_sizes(index.store.get_entry_ids()).all()
        and "not verified" not in captured_logs()
    )
    index = Index.build(
        FORMAT_1_DIRECTORY / "city.keras", tmp_path / "images", tmp_path / "map", verify=False
    )
    assert not list((tmp_path / "map").glob("local*")) and "0 to add" in captured_logs()


def test_stored_index_results_are_unchanged():
    index = Index.open(STORED_DIRECTORY / "index")
    (match,) = index.search(render_view(101), top=1).matches
    assert (match.path, match.latitude, match.score) == ("101.png", 51.01, pytest.approx(1, abs=0.01))
    assert (len(index), index.calibration.false_accept_rate) == (5, 0.25)


def test_stored_compressed_index_results_are_unchanged():
    index = Index.open(STORED_DIRECTORY / "compressed_index")
    queries = index.store.descriptors.read()[:20].astype(np.float32)
    assert index.store.compressed.size == 256
    assert [result.matches[0].row for result in index.search_all(queries, top=1)] == list(range(20))
