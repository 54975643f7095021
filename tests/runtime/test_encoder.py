"""`Encoder` on the stored samples, against the outputs that Keras computed for them."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from keras_vlad import Encoder
from keras_vlad.core.errors import ImageError, InputError
from tests.runtime.stored import FACE_MODEL, FLOAT16_MODEL, IMAGES, KERAS_OUTPUTS, MEMBERS, PLACE_MODEL


@pytest.fixture(scope="module")
def places():
    return Encoder(PLACE_MODEL)


@pytest.fixture(scope="module")
def faces():
    return Encoder(FACE_MODEL)


def test_files_and_arrays_match_keras(places, tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    descriptors = places.embed([tmp_path / "a.png", *IMAGES[1:]])
    assert descriptors.dtype == np.float32
    assert_allclose(descriptors, KERAS_OUTPUTS["places"], atol=1e-5)
    assert_allclose(Encoder(FLOAT16_MODEL).embed(IMAGES), KERAS_OUTPUTS["places"], atol=1e-2)
    assert places.embed([]).shape == (0, 64)


def test_bgr_bgra_and_grayscale_arrays(places):
    bgr_encoder, gray = Encoder(PLACE_MODEL, bgr=True, threads=1), IMAGES[0, ..., 0]
    bgra = np.dstack([IMAGES[1, ..., ::-1], np.full_like(gray, 255)])
    assert_allclose(bgr_encoder.embed([IMAGES[0, ..., ::-1], bgra]), KERAS_OUTPUTS["places"][:2], atol=1e-5)
    assert_allclose(bgr_encoder.embed(IMAGES[..., ::-1]), KERAS_OUTPUTS["places"], atol=1e-5)
    assert_allclose(bgr_encoder.embed([gray]), places.embed([np.dstack([gray] * 3)]), atol=1e-5)


def test_thread_count_is_applied_and_spinning_is_off():
    options = Encoder(PLACE_MODEL, threads=3)._session.get_session_options()
    assert options.intra_op_num_threads == 3
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"
    with pytest.raises(InputError, match="threads"):
        Encoder(PLACE_MODEL, threads=0)


def test_encoder_is_thread_safe(places):
    with ThreadPoolExecutor(4) as pool:
        for descriptors in pool.map(places.embed, [IMAGES] * 8):
            assert_allclose(descriptors, KERAS_OUTPUTS["places"], atol=1e-5)


def test_unreadable_image_raises_or_gives_nan_row(places):
    with pytest.raises(ImageError, match="missing"):
        places.embed(["missing.jpg"])
    failed_indices = []
    descriptors = places.embed(["missing.jpg", IMAGES[1]], on_error=lambda row, _: failed_indices.append(row))
    assert failed_indices == [0]
    assert np.isnan(descriptors[0]).all()
    assert_allclose(descriptors[1], KERAS_OUTPUTS["places"][1], atol=1e-5)


@pytest.mark.parametrize("batch", [IMAGES / 255, IMAGES.transpose(0, 3, 1, 2), IMAGES[0], IMAGES[:, :0]])
def test_run_rejects_wrong_shape_or_dtype(places, batch):
    with pytest.raises(InputError, match=r"shape|takes image"):
        places.run(batch)


def test_set_descriptor_is_independent_of_order_and_batch(faces):
    descriptors = faces.embed_sets([MEMBERS[:1], MEMBERS, list(MEMBERS[::-1])])
    assert_allclose(descriptors[1:], KERAS_OUTPUTS["descriptor"][[0, 0]], atol=1e-5)
    assert_allclose(descriptors[:1], faces.embed(MEMBERS[:1]), atol=1e-5)
    assert_allclose(faces.contributions(MEMBERS), KERAS_OUTPUTS["contribution"][0], atol=1e-5)
    assert faces.embed_sets([]).shape == (0, 128)


def test_long_track_weighs_as_one_image_in_bounded_memory(faces):
    frames, tracks = [*MEMBERS[1:], *[MEMBERS[0]] * 5000], [None] * 4 + ["video"] * 5000
    faces.embed_sets([MEMBERS])
    tracemalloc.start()
    descriptor = faces.embed_sets([frames], tracks=[tracks])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(descriptor, KERAS_OUTPUTS["descriptor"], atol=1e-4)
    assert peak < 5000 * MEMBERS[0].nbytes / 2


@pytest.mark.parametrize(
    ("sets", "tracks", "message"),
    [
        ([MEMBERS, []], None, "Set 1"),
        (["a.jpg", "b.jpg"], None, "list of one or more"),
        (MEMBERS, None, "list of one or more images"),
        ([MEMBERS], [], "each of 1 sets"),
        ([MEMBERS], [["a"]], "each of 5 members"),
    ],
)
def test_invalid_sets_raise(faces, sets, tracks, message):
    with pytest.raises(InputError, match=message):
        faces.embed_sets(sets, tracks=tracks)


def test_place_model_rejects_sets(places):
    with pytest.raises(InputError, match="does not pool sets"):
        places.embed_sets([IMAGES])


def serialize_with_metadata(**changes):
    file = onnx.load(PLACE_MODEL)
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    metadata |= {f"keras_vlad.{key}": value for key, value in changes.items()}
    onnx.helper.set_model_props(file, metadata if changes else {})
    return file.SerializeToString()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "no file"),
        (b"", "not a valid ONNX file"),
        (b"PK\x03\x04 a zip", "not a valid ONNX file"),
        (PLACE_MODEL.read_bytes()[:5000], "not a valid ONNX file"),
        (serialize_with_metadata(), "not exported by keras-vlad"),
        (serialize_with_metadata(format="2"), "Upgrade"),
        (serialize_with_metadata(probes="[{}]"), "damaged"),
        (serialize_with_metadata(precision="int3"), "damaged"),
    ],
    ids=range(8),
)
def test_invalid_files_raise(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        Encoder(tmp_path / "m.onnx")


def test_encoder_imports_neither_keras_nor_tensorflow():
    code = f"""
import sys, numpy, keras_vlad
keras_vlad.Encoder({str(FACE_MODEL)!r}).embed_sets([numpy.zeros((2, 24, 24, 3), "uint8")])
keras_vlad.export.check({str(PLACE_MODEL)!r})
print({{"keras", "tensorflow", "onnx_ir"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_replaced_file_raises(tmp_path):
    (tmp_path / "m.onnx").write_bytes(FACE_MODEL.read_bytes())
    encoder = Encoder(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(PLACE_MODEL.read_bytes())
    with pytest.raises(InputError, match="replaced"):
        encoder.embed_sets([MEMBERS])
