"""The parity check, and the `check` command."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from keras_vlad import Encoder
from keras_vlad.core.errors import DeviceError, InputError
from keras_vlad.runtime import ort_session, parity
from keras_vlad.runtime.ort_session import CPU, CUDA
from keras_vlad.runtime.parity import check, compare_outputs
from tests.runtime.stored import FACE_MODEL, FLOAT16_MODEL, PLACE_MODEL

EYE = np.eye(3, 4, dtype=np.float32)


def compare_descriptors(actual, expected=EYE):
    return compare_outputs(
        lambda _: {"descriptor": actual}, [({}, {"descriptor": expected})], provider=CPU, arithmetic="float32"
    )


@pytest.fixture
def missing_cuda_libraries(monkeypatch):
    """onnxruntime-gpu without CUDA's libraries: it lists the provider, and then runs on the CPU."""
    session_class = ort.InferenceSession
    on_cpu = {"providers": [CPU]}
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort, "InferenceSession", lambda model, *_, **__: session_class(model, **on_cpu))


@pytest.mark.parametrize(
    ("file", "arithmetic"), [(PLACE_MODEL, "float32"), (FACE_MODEL, "float32"), (FLOAT16_MODEL, "float16")]
)
def test_stored_samples_pass(file, arithmetic):
    (row,) = check(file, device="cpu").rows
    assert (row.provider, row.arithmetic, row.passed) == (CPU, arithmetic, True)


def test_metrics_of_a_known_rotation():
    actual = EYE.copy()
    actual[0] = np.cos(0.1), 0, 0, np.sin(0.1)
    row = compare_descriptors(actual)
    assert (row.distance, row.difference, row.cosine) == pytest.approx(
        (2 * np.sin(0.05), np.sin(0.1), np.cos(0.1))
    )
    assert row.same_order
    assert not row.passed


def test_small_differences_accumulate_in_long_descriptor():
    expected = np.full((1, 32768), 32768**-0.5)
    assert not compare_descriptors(expected + 1e-4 * (-1) ** np.arange(32768), expected).passed


def test_changed_ranking_is_detected():
    expected = np.array([[1, 0], [0.8, 0.6], [0, 1]])
    assert not compare_descriptors(expected[[0, 2, 1]], expected).same_order


@pytest.mark.parametrize("actual", [EYE * np.nan, EYE * 0, EYE[:, :3], EYE[:1]])
def test_nan_zeros_and_wrong_shapes_fail(actual):
    assert not compare_descriptors(actual).passed


def test_check_command_passes_intact_file_and_fails_modified_file(cli, tmp_path):
    assert json.loads(cli("check", PLACE_MODEL, "--json").stdout)["passed"]
    file = onnx.load(PLACE_MODEL)
    kernel = next(tensor for tensor in file.graph.initializer if list(tensor.dims) == [8, 8, 3, 3])
    kernel.raw_data = (onnx.numpy_helper.to_array(kernel) + np.float32(0.01)).tobytes()
    onnx.save(file, tmp_path / "m.onnx")
    assert "FAIL" in cli("check", tmp_path / "m.onnx", fails=True).stdout


@pytest.mark.skipif(CUDA in ort.get_available_providers(), reason="needs the CPU build of onnxruntime")
def test_cuda_on_cpu_build_gives_install_command(cli):
    result = cli("check", PLACE_MODEL, "--device", "cuda", fails=True)
    assert "onnxruntime-gpu" in result.stderr
    assert not result.stdout


def test_cuda_never_falls_back_to_cpu(missing_cuda_libraries, monkeypatch):
    with pytest.raises(DeviceError, match="pip uninstall"):
        check(PLACE_MODEL, device="cuda")
    report = check(PLACE_MODEL)
    assert [row.provider for row in report.rows] == [CPU]
    assert f"Not checked: {CUDA}" in str(report)
    assert "pip uninstall" in str(report)
    monkeypatch.setattr(
        ort_session, "packages_distributions", lambda: {"onnxruntime": ["onnxruntime", "onnxruntime-gpu"]}
    )
    with pytest.raises(DeviceError, match="Both onnxruntime and onnxruntime-gpu"):
        Encoder(PLACE_MODEL, device="cuda")


def test_tensorrt_is_skipped_by_default(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["TensorrtExecutionProvider", CPU])
    report = check(PLACE_MODEL)
    assert ([row.provider for row in report.rows], report.skipped) == ([CPU], ())


def test_cuda_is_checked_with_tf32_off_and_on(monkeypatch):
    tf32_options = []

    def open_session(path, provider):
        tf32_options.append(provider.options["use_tf32"])
        return ort_session.open_session(path)

    monkeypatch.setattr(parity, "open_session", open_session)
    rows = check(PLACE_MODEL, device="cuda").rows[1:]
    assert tf32_options == ["0", "1"]
    assert [(row.arithmetic, row.limit) for row in rows] == [("float32", 1e-3), ("tf32", 5e-2)]


def test_unknown_device_raises():
    with pytest.raises(InputError, match="cpu, cuda"):
        Encoder(PLACE_MODEL, device="gpu")
