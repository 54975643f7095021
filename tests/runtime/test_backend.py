import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from keras_vlad import Encoder
from keras_vlad.runtime import backend
from keras_vlad.runtime.ort_session import run_session
from tests import tiny
from tests.runtime.stored import FACE_MODEL, KERAS_OUTPUTS, MEMBERS


def test_parallel_streams_keep_order_and_survive_file_deletion(streets, tmp_path):
    model, images = tiny.build_place_model(), sorted((streets / "train").rglob("*.png"))[:71]
    model.adapt(images)
    model.export(tmp_path / "m.onnx", format="onnx")
    first, second = (Encoder(tmp_path / "m.onnx", threads=2) for _ in range(2))
    np.testing.assert_allclose(first.embed(images), model.embed(images), atol=1e-4)
    (tmp_path / "m.onnx").unlink()
    np.testing.assert_allclose(second.embed(images), model.embed(images), atol=1e-4)


def test_set_members_run_in_parallel_streams(monkeypatch):
    barrier, part_sizes = threading.Barrier(2), []

    def run_part(session, output_names, images):
        barrier.wait(timeout=60)  # Raises unless two parts run at the same time.
        part_sizes.append((len(images), session.get_session_options().intra_op_num_threads))
        return run_session(session, output_names, images)

    monkeypatch.setattr(backend, "run_session", run_part)
    members = np.tile(MEMBERS, (6, 1, 1, 1))  # Repeating every member does not change the descriptor.
    np.testing.assert_allclose(
        Encoder(FACE_MODEL, threads=2).embed_sets([members]), KERAS_OUTPUTS["descriptor"], atol=1e-4
    )
    assert part_sizes == [(15, 1), (15, 1)]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_respect_cpu_affinity():
    script = f"""
import os
os.sched_setaffinity(0, affinity := {{min(os.sched_getaffinity(0))}})
from keras_vlad import Encoder
encoder = Encoder({str(FACE_MODEL)!r})
assert all(os.sched_getaffinity(int(thread)) == affinity for thread in os.listdir("/proc/self/task"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
