import os
import shutil
import signal
import socket
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import tests.server
from keras_vlad import Index, Item
from keras_vlad.core.errors import InputError
from keras_vlad.faces.detector import YUNET
from keras_vlad.index.extraction.dask import _split_into_chunks, extract_on_cluster
from keras_vlad.index.extraction.extractor import PlaceExtractor
from keras_vlad.index.extraction.tasks import ExtractionTask
from keras_vlad.workflows.embed import embed_folder
from tests.runtime.stored import FACE_MODEL
from tests.streets import write_street

distributed = pytest.importorskip("distributed")
server = tests.server.server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    loopback = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs=loopback,
        env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path_factory.mktemp("empty_hub_cache"))},
    ) as cluster:
        yield cluster


def test_index_and_embed_equal_local_run(cluster, model, image_paths, tmp_path, captured_logs):
    image_paths[2].write_text("broken")
    expected = model.embed(image_paths, on_error=lambda *_: None)
    embed_folder(model, tmp_path / "images", tmp_path / "out.npy", scheduler=cluster.scheduler_address)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-6)
    index = Index.build(model, tmp_path / "images", tmp_path / "index", scheduler=cluster.scheduler_address)
    np.testing.assert_allclose(index.store.descriptors.read(), np.delete(expected, 2, axis=0), atol=1e-6)
    assert image_paths[2].name in captured_logs()


def test_killed_worker_neither_loses_nor_repeats_results(cluster, model, tmp_path):
    image_paths = write_street(tmp_path / "images", range(40)) * 5
    tasks = [ExtractionTask(Item(), image_path) for image_path in image_paths]
    with closing(
        extract_on_cluster(PlaceExtractor(model), tasks, cluster.scheduler_address, "cpu")
    ) as chunks:
        first = next(chunks)
        busiest = max(cluster.scheduler.workers.values(), key=lambda w: len(w.processing) + len(w.has_what))
        assert busiest.processing or busiest.has_what
        os.kill(busiest.pid, signal.SIGKILL)
        actual = [features.descriptor for (features,) in (first, *chunks)]
    np.testing.assert_allclose(actual, model.embed(image_paths), atol=1e-6)


def test_unreachable_scheduler_raises_input_error(model, image_paths, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_vlad.index.extraction.dask._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(InputError, match="No Dask scheduler"):
            embed_folder(model, tmp_path / "images", tmp_path / "out.npy", scheduler=address)


def test_workers_receive_default_detector(cluster, server, real_data, tmp_path):
    detector_path = real_data / "models" / YUNET.name
    server.files[f"{YUNET.repository}/resolve/{YUNET.revision}/{YUNET.name}"] = detector_path.read_bytes()
    for person_directory in sorted((real_data / "faces/val_uncropped").iterdir())[:2]:
        shutil.copytree(
            person_directory, tmp_path / "people" / person_directory.name, copy_function=shutil.copyfile
        )
    actual = Index.build(
        FACE_MODEL, tmp_path / "people", tmp_path / "actual", scheduler=cluster.scheduler_address
    )
    expected = Index.build(FACE_MODEL, tmp_path / "people", tmp_path / "expected", detector=detector_path)
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(actual.store.descriptors.read(), expected.store.descriptors.read(), atol=1e-5)
    assert (tmp_path / "actual/detector.onnx").read_bytes() == (
        tmp_path / "expected/detector.onnx"
    ).read_bytes()


def test_update_uses_enrolled_descriptors_like_local_run(cluster, real_data, tmp_path):
    person_directory, *other_directories = sorted((real_data / "faces/val_uncropped").iterdir())[1:5]
    gallery = shutil.copytree(person_directory, tmp_path / "people/person", copy_function=shutil.copyfile)
    options = {"detector": real_data / "models" / YUNET.name}
    schedulers = {"actual": cluster.scheduler_address, "expected": None}
    for name in schedulers:
        Index.build(FACE_MODEL, gallery.parent, tmp_path / name, **options)
    faces = [np.asarray(Image.open(min(path.iterdir()))) for path in (*other_directories, person_directory)]
    Image.fromarray(np.hstack(faces)).save(gallery / "group.png")
    actual, expected = (
        Index.build(FACE_MODEL, gallery.parent, tmp_path / name, scheduler=scheduler, **options)
        for name, scheduler in schedulers.items()
    )
    np.testing.assert_allclose(actual.store.descriptors.read(), expected.store.descriptors.read(), atol=1e-5)


def test_chunks_keep_each_person_together_in_order():
    tasks = [
        ExtractionTask(Item(person=person), "") for person in ("a", "b", "a", None, None, "c", "c", "c", "d")
    ]
    chunks = [[task.item.person for task in chunk] for chunk in _split_into_chunks(tasks, 2)]
    assert chunks == [["a", "b", "a"], [None, None], ["c", "c", "c"], ["d"]]
