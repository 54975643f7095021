"""GhostVLAD on a pretrained ONNX embedder."""

import hashlib
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

from keras_vlad import Encoder, data, zoo
from keras_vlad.core.errors import ExportError, InputError
from keras_vlad.core.limits import ONNX_BYTES
from keras_vlad.core.output_guard import ONNX_MODEL, check_output
from keras_vlad.export import to_onnx, to_saved_model
from keras_vlad.faces.onnx_embedder import EmbedderGraph
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime.probes import make_synthetic_images
from keras_vlad.zoo import onnx_faces
from tests.embedders import write_embedder
from tests.server import server  # noqa: F401

FACES = make_synthetic_images(5, 112, 112)
SCALED = {
    "raw": FACES * 1.0,
    "arcface": FACES / 127.5 - 1,
    "imagenet": (FACES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
}


@pytest.mark.parametrize(
    ("scaling", "graph_options"),
    [
        ("raw", {}),
        ("arcface", {"batch": "N", "ending": "flatten", "opset": 8}),
        ("imagenet", {"ending": "merge"}),
        ("imagenet", {"channels_last": True, "opset": 21}),
    ],
)
def test_embedder_graph_matches_onnx_file(tmp_path, scaling, graph_options):
    embed = write_embedder(tmp_path / "e.onnx", **graph_options)
    vectors, expected = (
        EmbedderGraph((tmp_path / "e.onnx").read_bytes(), scaling)(FACES),
        embed(SCALED[scaling]),
    )
    np.testing.assert_allclose(vectors, expected, atol=1e-4 * np.abs(expected).max())


def test_graph_resize_matches_loader(tmp_path):
    embed = write_embedder(tmp_path / "e.onnx", size=48)
    resized = np.stack([Image.fromarray(face).resize((48, 48), Image.Resampling.BILINEAR) for face in FACES])
    vectors = EmbedderGraph((tmp_path / "e.onnx").read_bytes(), "arcface")(FACES)
    np.testing.assert_allclose(l2_normalize(vectors), l2_normalize(embed(resized / 127.5 - 1)), atol=0.02)


@pytest.mark.parametrize(
    ("graph_options", "target"), [({}, "cpu"), ({"ending": "merge", "opset": 21}, "portable")]
)
def test_saved_and_exported_files_contain_embedder(tmp_path, graph_options, target):
    expected = l2_normalize(write_embedder(tmp_path / "e.onnx", **graph_options)(SCALED["arcface"]))
    built = zoo.build("ghostvlad_onnx", weights=tmp_path / "e.onnx", scaling="arcface")
    built.save(tmp_path / "faces.keras")
    (tmp_path / "e.onnx").unlink()
    model = zoo.load(tmp_path / "faces.keras")
    encoder = Encoder(to_onnx(model, tmp_path / "faces.onnx", target=target).path)

    check_output(encoder.path, ONNX_MODEL)  # A later export may replace it.
    assert encoder.info == built.info and encoder.info.threshold and not encoder.info.caution
    for descriptors in (model.embed(FACES), encoder.embed(FACES), model.predict(FACES[:, None], verbose=0)):
        np.testing.assert_allclose(descriptors, expected, atol=1e-4)
    sets = [list(FACES), list(FACES[:2])]
    np.testing.assert_allclose(encoder.embed_sets(sets), built.embed_sets(sets), atol=1e-4)
    with pytest.raises(ExportError, match="ONNX"):
        to_saved_model(model, tmp_path / "saved")


def test_fingerprint_depends_on_file_and_scaling(tmp_path):
    def compute_fingerprint(seed, scaling):
        write_embedder(tmp_path / "e.onnx", seed=seed)
        return zoo.build("ghostvlad_onnx", weights=tmp_path / "e.onnx", scaling=scaling).info.fingerprint

    fingerprints = [
        compute_fingerprint(*case) for case in [(0, "raw"), (0, "raw"), (1, "raw"), (0, "arcface")]
    ]
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 3


def test_sface_is_cached_and_checksummed(tmp_path, server, monkeypatch):  # noqa: F811
    embed, hub_file = write_embedder(tmp_path / "e.onnx"), onnx_faces.SFACE
    content = server.files[f"{hub_file.repository}/resolve/{hub_file.revision}/{hub_file.name}"] = (
        tmp_path / "e.onnx"
    ).read_bytes()
    with pytest.raises(InputError, match="SHA-256"):
        zoo.build("ghostvlad_sface")
    monkeypatch.setattr(onnx_faces, "SFACE", replace(hub_file, sha256=hashlib.sha256(content).hexdigest()))
    np.testing.assert_allclose(
        zoo.build("ghostvlad_sface").embed(FACES), l2_normalize(embed(SCALED["raw"])), atol=1e-4
    )
    assert server.downloads == 2


def test_missing_or_invalid_embedder_is_rejected(tmp_path):
    write_embedder(tmp_path / "e.onnx")
    write_embedder(tmp_path / "eight.onnx", batch=8, ending="flatten")
    (tmp_path / "truncated.onnx").write_bytes((tmp_path / "e.onnx").read_bytes()[:999])
    (tmp_path / "empty.onnx").touch()
    for options, message in [
        ({}, "--weights"),
        ({"weights": tmp_path / "e.onnx"}, "--scaling"),
        ({"weights": tmp_path / "e.onnx", "scaling": "arcfac"}, "Did you mean 'arcface'"),
        ({"weights": tmp_path / "eight.onnx", "scaling": "raw"}, "eight.onnx cannot be used"),
        ({"weights": tmp_path / "empty.onnx", "scaling": "raw"}, "empty.onnx cannot be used"),
        ({"weights": tmp_path / "truncated.onnx", "scaling": "raw"}, "not a complete ONNX file"),
    ]:
        with pytest.raises(InputError, match=message):
            zoo.build("ghostvlad_onnx", **options)


@pytest.mark.parametrize("external", [False, True])
def test_embedder_size_limit_includes_external_data(tmp_path, monkeypatch, external):
    expected = l2_normalize(write_embedder(path := tmp_path / "e.onnx")(SCALED["raw"]))
    limit = replace(ONNX_BYTES, maximum=path.stat().st_size // 2)
    onnx.save(onnx.load(path), path, save_as_external_data=external, location="e.data")
    assert (path.stat().st_size < limit.maximum) == external
    model = zoo.build("ghostvlad_onnx", weights=path, scaling="raw")
    np.testing.assert_allclose(model.embed(FACES), expected, atol=1e-4)
    monkeypatch.setattr(onnx_faces, "ONNX_BYTES", limit)
    with pytest.raises(InputError, match="too large"):
        zoo.build("ghostvlad_onnx", weights=path, scaling="raw")


def test_blurred_faces_contribute_little_and_fit_preserves_single_face_descriptors(real_data):
    model = zoo.build("ghostvlad_onnx", weights=real_data / "models/MobileFaceNet.onnx", scaling="imagenet")
    sets = data.templates(real_data / "faces/val_templates").sets[:6]

    def compute_degraded_fraction():
        contributions = np.array([model.contributions(members) for members in sets])
        return np.mean(contributions[:, 2:].sum(axis=1) / contributions.sum(axis=1))

    untrained, single_descriptors = compute_degraded_fraction(), model.embed(sets[0][:2])
    assert untrained < 0.2  # A plain mean gives them 0.6.
    people = data.identities(real_data / "faces/train")
    model.fit(people.drop_indices(range(64, len(people))), batch_size=16, epochs=1)
    assert model.trained and compute_degraded_fraction() != untrained and compute_degraded_fraction() < 0.2
    np.testing.assert_allclose(model.embed(sets[0][:2]), single_descriptors, atol=1e-4)
