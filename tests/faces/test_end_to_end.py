"""Face search from files to names, on synthetic faces and models. Needs no research data."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from keras_vlad import Encoder, Index, export, zoo
from keras_vlad.faces import Detector, find_faces
from keras_vlad.faces import detector as detector_module
from keras_vlad.zoo import onnx_faces
from tests.server import server  # noqa: F401
from tests.synthetic_faces import (
    draw_face,
    draw_scene,
    write_face_detector,
    write_face_embedder,
    write_scene,
)
from tests.videos import write_video

GROUP = [("Bob", 20, 30, 80), ("Dee", 190, 120, 64), ("Ada", 350, 60, 112)]
"""The faces of the group image from left to right. Dee is not enrolled."""


def make_box(face):
    _, left, top, side = face
    return left, top, side, side


def draw_frames(count, *faces, background_seed=0):
    """Returns `count` frames in which `faces` move right by 2 pixels per frame."""
    frames = []
    for index in range(count):
        shifted = [(name, left + 2 * index, top, side) for name, left, top, side in faces]
        frames.append(np.asarray(draw_scene(*shifted, background_seed=background_seed)))
    return frames


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with both models, a gallery of three people, a group image and a video of two shots."""
    root = tmp_path_factory.mktemp("synthetic_faces")
    write_face_detector(root / "yunet.onnx")
    model = zoo.build("ghostvlad_sface", weights=write_face_embedder(root / "sface.onnx"))
    export.to_onnx(model, root / "model.onnx")

    write_scene(root / "people/Ada/alone.png", ("Ada", 100, 50, 96))
    write_scene(root / "people/Ada/with_dee.png", ("Dee", 184, 64, 112), ("Ada", 400, 20, 56))
    write_scene(root / "people/Bob/alone.png", ("Bob", 240, 100, 72))
    write_video(root / "people/Cyd/talk.mp4", draw_frames(6, ("Cyd", 200, 60, 96)))

    write_scene(root / "party.jpg", *GROUP)
    first_shot = draw_frames(10, ("Ada", 40, 60, 96), ("Dee", 300, 80, 80))
    second_shot = draw_frames(10, ("Ada", 60, 60, 96), ("Cyd", 320, 40, 96), background_seed=1)
    write_video(root / "interview.mp4", first_shot + second_shot)
    return root


@pytest.fixture(scope="module")
def index_directory(directory, cli):
    arguments = directory / "model.onnx", directory / "people", "--detector", directory / "yunet.onnx"
    cli("index", *arguments, "--out", directory / "index")
    return directory / "index"


@pytest.fixture(scope="module")
def search(index_directory, cli):
    def run(*queries):
        output = cli("search", index_directory, *queries, "--json").stdout
        return [json.loads(line) for line in output.splitlines()]

    return run


def get_name(result):
    return result["matches"][0]["person"] if result["verdict"] == "match" else result["verdict"]


@pytest.mark.parametrize(
    ("size", "faces", "tolerance"),
    [((480, 240), GROUP, 0.01), ((3000, 2000), [("Ada", 300, 400, 700), ("Bob", 2301, 777, 100)], 5)],
)
def test_detector_returns_boxes_from_left_to_right(directory, size, faces, tolerance):
    detections = Detector(directory / "yunet.onnx").detect(draw_scene(*faces, size=size))
    actual = [detection.box for detection in detections]
    np.testing.assert_allclose(actual, [make_box(face) for face in faces], atol=tolerance)


def test_descriptors_are_those_of_the_aligned_faces(directory):
    model, detector = Encoder(directory / "model.onnx"), Detector(directory / "yunet.onnx")
    (result,) = find_faces(model, detector, [draw_scene(*GROUP)])
    expected = model.embed([draw_face(name) for name, *_ in GROUP])
    similarities = np.array([face.descriptor for face in result.faces]) @ expected.T
    assert np.diag(similarities).min() > 0.95
    assert similarities[~np.eye(3, dtype=bool)].max() < 0.3


def test_index_enrolls_only_the_subject_of_each_directory(index_directory):
    index = Index.open(index_directory)
    assert len(index) == 4
    expected_boxes = {"Ada": [(100, 50, 96, 96), (400, 20, 56, 56)], "Bob": [(240, 100, 72, 72)], "Dee": []}
    for name, expected in expected_boxes.items():
        matches = index.search(draw_face(name)).matches
        assert [match.person for match in matches] == [name] * len(expected)
        assert sorted(tuple(match.box) for match in matches) == expected


def test_search_names_each_face_in_a_group_image(directory, search, tmp_path):
    *results, empty = search(directory / "party.jpg", write_scene(tmp_path / "empty.png"))
    assert [get_name(result) for result in results] == ["Bob", "unknown", "Ada"]
    np.testing.assert_allclose([result["box"] for result in results], [*map(make_box, GROUP)], atol=2)
    assert (empty["verdict"], empty["matches"]) == ("no_face", [])


def test_search_names_each_track_and_splits_tracks_at_a_cut(directory, search):
    results = search(directory / "interview.mp4")
    actual = [(get_name(result), round(result["start"], 1), round(result["end"], 1)) for result in results]
    assert actual == [("Ada", 0, 0.8), ("unknown", 0, 0.8), ("Ada", 1, 1.8), ("Cyd", 1, 1.8)]
    frames = results[0]["frames"]
    expected_boxes = [(40 + 4 * sample, 60, 96, 96) for sample in range(5)]
    np.testing.assert_allclose([frame["box"] for frame in frames], expected_boxes, atol=2)
    assert sum(frame["contribution"] for frame in frames) == pytest.approx(1)


def test_python_example_in_the_manual(directory, server, monkeypatch, tmp_path, capsys):  # noqa: F811
    """Runs the example that downloads both models, with the synthetic ones served in their place."""
    downloads = [(onnx_faces, "SFACE", "sface.onnx"), (detector_module, "YUNET", "yunet.onnx")]
    for module, constant, file_name in downloads:
        hub_file, content = getattr(module, constant), (directory / file_name).read_bytes()
        server.files[f"{hub_file.repository}/resolve/{hub_file.revision}/{hub_file.name}"] = content
        monkeypatch.setattr(module, constant, replace(hub_file, sha256=hashlib.sha256(content).hexdigest()))
    monkeypatch.chdir(tmp_path)
    for name in ("people", "party.jpg", "interview.mp4"):
        (directory / name).copy_into(tmp_path)
    write_scene(tmp_path / "ada1.jpg", ("Ada", 100, 50, 96))
    write_scene(tmp_path / "ada2.jpg", ("Bob", 40, 50, 96), ("Ada", 300, 100, 64))
    write_video(tmp_path / "door.mp4", draw_frames(6, ("Ada", 200, 60, 96)))

    page = (Path(__file__).parents[2] / "docs/faces.md").read_text()
    (example,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    exec(example, {})

    *search_lines, faces_line, verification_line = capsys.readouterr().out.splitlines()
    verdicts = re.findall(r"^(party|interview)\..*: (match|unknown)", "\n".join(search_lines), re.MULTILINE)
    assert verdicts == [
        *(("party", verdict) for verdict in ("match", "unknown", "match")),
        *(("interview", verdict) for verdict in ("match", "unknown", "match", "match")),
    ]
    assert faces_line.count("(32,)") == len(GROUP)
    assert verification_line.startswith("True")
