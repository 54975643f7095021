"""The programs in `examples/`."""

import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from json import loads
from pathlib import Path

import pytest
import uvicorn

from keras_vlad import Index
from tests.streets import render_view, save_image, write_street
from tests.videos import write_video

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    write_street(root / "images", range(12))
    Index.build("vlad_sift", root / "images", root / "map")
    return root


@pytest.fixture(scope="module")
def post(directory):
    """Starts the service as its `main` configures it, and yields a function that posts to it."""
    with pytest.MonkeyPatch.context() as patch:
        configs = []
        patch.setattr(
            uvicorn, "run", lambda *args, **options: configs.append(uvicorn.Config(*args, **options))
        )
        runpy.run_path(EXAMPLES / "service.py")["main"](directory / "map")
    assert configs[0].host == "127.0.0.1"
    server, listener = uvicorn.Server(configs[0]), socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()

    def send_request(body):
        connection = HTTPConnection(*listener.getsockname(), timeout=60)
        with suppress(ConnectionError):  # The server may reject the request before the upload ends.
            connection.request("POST", "/search?top=1", body)
        response = connection.getresponse()
        return response.status, response.read().decode()

    yield send_request
    server.should_exit = True
    thread.join()


def test_camera_prints_one_line_per_frame(directory, capsys):
    video = write_video(directory / "sequence.mp4", [render_view(place, 1) for place in (3, 4, 80)])
    runpy.run_path(EXAMPLES / "camera.py")["main"](directory / "map", str(video))
    first, second, third = capsys.readouterr().out.splitlines()
    assert "@500300@" in first and "@500400@" in second and third == "no match"


def test_service_handles_concurrent_requests(directory, post, monkeypatch):
    barrier, search_all = threading.Barrier(4, timeout=30), Index.search_all

    def search_after_barrier(*args, **options):
        barrier.wait()
        return search_all(*args, **options)

    monkeypatch.setattr(Index, "search_all", search_after_barrier)
    images = [save_image(directory / "query.jpg", render_view(place, 1)).read_bytes() for place in range(4)]
    with ThreadPoolExecutor(4) as pool:
        responses = [loads(text) for _, text in pool.map(post, images)]
    eastings = [response["matches"][0]["position"]["easting"] for response in responses]
    assert eastings == [500000, 500100, 500200, 500300]


def test_service_rejects_oversized_and_invalid_uploads(directory, post):
    assert post(bytes(20_000_001))[0] == 413
    assert post(bytes(10**6) for _ in range(21))[0] == 413  # Chunked, without Content-Length.
    for body in (b"", b"not an image", str(next((directory / "images").iterdir())).encode()):
        assert post(body)[0] == 400
