"""OpenVINO behind `Encoder`. The minimum file size is lifted, so that the stored sample qualifies."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_vlad import Encoder
from keras_vlad.core.errors import DeviceError, InputError
from keras_vlad.runtime import backend_selection, openvino_model
from keras_vlad.runtime.parity import check
from keras_vlad.runtime.probes import make_synthetic_images
from tests.runtime.stored import FACE_MODEL, FLOAT16_MODEL, IMAGES, KERAS_OUTPUTS, PLACE_MODEL

pytestmark = pytest.mark.skipif(not openvino_model.find_spec("openvino"), reason="needs openvino")

LONG_LIST, EXPECTED = np.tile(IMAGES, (40, 1, 1, 1)), np.tile(KERAS_OUTPUTS["places"], (40, 1))
PROGRAM = f"""
import os, sys, numpy as np, keras_vlad
from keras_vlad.runtime import openvino_model
openvino_model.FILE_SIZE_RANGE = range(10**9)
encoder, frame = keras_vlad.Encoder({str(PLACE_MODEL)!r}), np.random.randint(0, 255, (1, 48, 64, 3), "uint8")
first = encoder.run(frame)
assert "openvino" not in sys.modules
for _ in range(3):
    encoder.run(frame)
assert encoder._backend.openvino.models
"""


@pytest.fixture
def compilations(monkeypatch):
    """The options of each model that gets compiled."""
    options = []

    def compile_model(path, shape, threads, stream_count, bfloat16):
        options.append({"threads": threads, "streams": stream_count, "bfloat16": bfloat16})
        return openvino_model.OpenVinoModel(path, shape, threads, stream_count, bfloat16=bfloat16)

    monkeypatch.setattr(openvino_model, "FILE_SIZE_RANGE", range(10**9))
    monkeypatch.setattr(backend_selection, "OpenVinoModel", compile_model)
    return options


def run_program(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_long_list_and_live_stream_switch_to_openvino(compilations):
    encoder = Encoder(PLACE_MODEL, threads=2)
    assert_allclose(encoder.embed(LONG_LIST), EXPECTED, atol=1e-5)
    assert_allclose([encoder.embed([image])[0] for image in IMAGES], KERAS_OUTPUTS["places"], atol=1e-5)
    assert compilations == [{"threads": 2, "streams": streams, "bfloat16": False} for streams in (2, 1)]
    assert len(encoder._backend.openvino.models) == 2
    with pytest.raises(InputError, match="takes image"):
        encoder.run(IMAGES[:1] / 255)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(encoder.run, LONG_LIST[:, None]))
    assert_allclose(np.concatenate(rows), EXPECTED, atol=1e-5)


def test_short_job_and_unsuitable_file_stay_in_onnxruntime(compilations, monkeypatch):
    short_job_encoder = Encoder(PLACE_MODEL)
    short_job_encoder.batch_size = 1
    short_job_encoder.embed(LONG_LIST[:20])
    Encoder(FLOAT16_MODEL, threads=2).embed(LONG_LIST)
    Encoder(PLACE_MODEL, threads=2, tolerance=0).to_search_precision().embed(LONG_LIST)
    monkeypatch.setattr(openvino_model, "FILE_SIZE_RANGE", range(10**6, 10**9))
    Encoder(PLACE_MODEL, threads=2).embed(LONG_LIST)
    assert not compilations


def test_only_search_uses_bfloat16(compilations):
    if not openvino_model.has_bfloat16():
        pytest.skip("needs a processor with bfloat16")
    encoder = Encoder(PLACE_MODEL, threads=2)
    for _ in range(2):
        distances = np.linalg.norm(encoder.to_search_precision().embed(LONG_LIST) - EXPECTED, axis=1)
    assert [options["bfloat16"] for options in compilations] == [True]
    assert 1e-4 < distances.max() < 0.1
    assert_allclose(encoder.embed(LONG_LIST), EXPECTED, atol=1e-5)


@pytest.mark.parametrize("corrupt_modes", [{True}, {True, False}])
def test_precision_beyond_tolerance_is_rejected(compilations, monkeypatch, corrupt_modes):
    run = openvino_model.OpenVinoModel.run

    def run_corrupted(self, names, batch):
        return [
            -output if compilations[-1]["bfloat16"] in corrupt_modes else output
            for output in run(self, names, batch)
        ]

    monkeypatch.setattr(openvino_model.OpenVinoModel, "run", run_corrupted)
    monkeypatch.setattr(backend_selection, "has_bfloat16", lambda: True)
    assert_allclose(
        Encoder(PLACE_MODEL, threads=2).to_search_precision().embed(LONG_LIST), EXPECTED, atol=1e-5
    )
    assert [options["bfloat16"] for options in compilations] == [True, False]


def test_in_graph_resize_gives_onnxruntime_descriptor(compilations):
    encoder, off_size_image = Encoder(PLACE_MODEL), make_synthetic_images(1, 73, 49)
    assert_allclose(
        [encoder.run(off_size_image) for _ in range(4)],
        [Encoder(PLACE_MODEL).run(off_size_image)] * 4,
        atol=1e-5,
    )
    assert len(compilations) == 1


def test_cpu_without_bfloat16_uses_float32(compilations, monkeypatch):
    monkeypatch.setattr(backend_selection, "has_bfloat16", lambda: False)
    assert_allclose(
        Encoder(PLACE_MODEL, threads=2).to_search_precision().embed(LONG_LIST), EXPECTED, atol=1e-5
    )


def test_replaced_file_is_not_compiled(compilations, tmp_path):
    (tmp_path / "m.onnx").write_bytes(PLACE_MODEL.read_bytes())
    encoder = Encoder(tmp_path / "m.onnx", threads=2)
    (tmp_path / "m.onnx").write_bytes(FLOAT16_MODEL.read_bytes())
    assert_allclose(encoder.to_search_precision().embed(LONG_LIST), EXPECTED, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
@pytest.mark.parametrize("name", ["Zürich 東京.ONNX", "\udcff/m.onnx"], ids=["unicode", "bytes"])
def test_non_ascii_file_name_is_supported(compilations, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(PLACE_MODEL.read_bytes())
    assert_allclose(Encoder(tmp_path / name, threads=2).embed(LONG_LIST), EXPECTED, atol=1e-5)


def test_parity_report_has_openvino_row(compilations):
    _, row = check(PLACE_MODEL).rows
    assert (row.provider, row.arithmetic, row.passed) == ("OpenVINO", "float32", True)


def test_openvino_telemetry_is_not_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('The telemetry was imported.')")
    path = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
    run_program(path + PROGRAM + "assert 'openvino_telemetry' not in sys.modules")
    with pytest.raises(subprocess.CalledProcessError):
        run_program(path + "import openvino")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_forked_child_runs_and_exits():
    run_program(f"""{PROGRAM}
if not os.fork():
    for model in (encoder, keras_vlad.Encoder(encoder.path)):
        assert all(np.allclose(model.run(frame), first, atol=1e-5) for _ in range(4))
    del encoder, model
    sys.exit()
assert os.wait()[1] == 0
assert np.allclose(encoder.run(frame), first, atol=1e-5)
""")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_respect_cpu_affinity():
    run_program(f"""
import os
os.sched_setaffinity(0, affinity := {{max(os.sched_getaffinity(0))}})
{PROGRAM}
assert all(os.sched_getaffinity(int(thread)) == affinity for thread in os.listdir("/proc/self/task"))
""")


def test_openvino_backend_compiles_at_once_and_onnxruntime_backend_never(compilations):
    assert_allclose(
        Encoder(PLACE_MODEL, backend="onnxruntime", threads=2).embed(LONG_LIST), EXPECTED, atol=1e-5
    )
    assert not compilations
    assert_allclose(Encoder(PLACE_MODEL, backend="openvino").run(IMAGES), KERAS_OUTPUTS["places"], atol=1e-5)
    assert len(compilations) == 1


def test_openvino_backend_evicts_the_oldest_shape(monkeypatch):
    monkeypatch.setattr(backend_selection, "_MEMORY_BUDGET_BYTES", 2 * PLACE_MODEL.stat().st_size)
    encoder = Encoder(PLACE_MODEL, backend="openvino")
    for batch_size in (1, 2, 3):
        assert_allclose(encoder.run(IMAGES[:batch_size]), KERAS_OUTPUTS["places"][:batch_size], atol=1e-5)
    assert [shape[0] for shape in encoder._backend.models] == [2, 3]


def test_openvino_backend_raises_instead_of_falling_back():
    with pytest.raises(DeviceError, match="tolerance=1e-12"):
        Encoder(PLACE_MODEL, backend="openvino", tolerance=1e-12).run(IMAGES)
    with pytest.raises(InputError, match="takes images"):
        Encoder(FACE_MODEL, backend="openvino")
    with pytest.raises(InputError, match="Did you mean 'openvino'"):
        Encoder(PLACE_MODEL, backend="OpenVino")
