"""Atomicity, caching and error messages of downloads."""

import hashlib
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import save

from keras_vlad.core.downloads import HubFile, WebFile, fetch_and_read, resolve_local_path
from keras_vlad.core.errors import InputError
from keras_vlad.zoo.state_dict import StateDict
from tests.server import COMMIT

BODY = save({"ramp": np.arange(1000, dtype="float32")})


@pytest.fixture
def web_file(server):
    server.files["w.safetensors"] = BODY
    return WebFile(f"{server.url}/w.safetensors", hashlib.sha256(BODY).hexdigest()[:8])


@pytest.fixture
def hub_file(server):
    server.files[f"owner/model/resolve/{COMMIT}/model.safetensors"] = BODY
    return HubFile("owner/model", revision=COMMIT, sha256=hashlib.sha256(BODY).hexdigest())


def list_cached_files(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize("source", ["web_file", "hub_file"])
def test_download_is_cached_and_repeated_if_corrupt(source, server, request):
    file = request.getfixturevalue(source)
    assert file.fetch().read_bytes() == BODY
    assert fetch_and_read(file, StateDict).get_tensor("ramp")[-1] == 999
    assert server.downloads == 1
    file.fetch().write_bytes(BODY[:500])
    assert fetch_and_read(file, StateDict).get_tensor("ramp")[-1] == 999
    assert server.downloads == 2


def test_truncated_response_is_not_cached(web_file, server, tmp_path):
    server.cut_at = 500
    with pytest.raises(InputError, match="Cannot download"):
        WebFile(web_file.url).fetch()
    assert not list_cached_files(tmp_path)


def test_checksum_mismatch_is_not_cached(web_file, server, tmp_path):
    server.files["w.safetensors"] = BODY[::-1]
    with pytest.raises(InputError, match="SHA-256"):
        web_file.fetch()
    assert not list_cached_files(tmp_path)


def test_interrupted_download_is_not_cached(web_file, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        web_file.fetch()
    assert not list_cached_files(tmp_path)


def test_offline_error_names_the_cache_path(web_file, server, tmp_path):
    server.shutdown()
    server.server_close()
    cache_path = tmp_path / "cache" / "keras_vlad" / "w.safetensors"
    with pytest.raises(InputError) as error:
        web_file.fetch()
    assert web_file.url in str(error.value) and f"put it at {cache_path}" in str(error.value)
    cache_path.write_bytes(BODY)
    assert web_file.fetch() == cache_path


def test_offline_error_names_the_hub_url(hub_file, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"resolve/0{40}/model\.safetensors on another machine"):
        hub_file.fetch()


def test_hub_checksum_mismatch_is_not_cached(hub_file, server):
    name = next(iter(server.files))
    server.files[name] = BODY[::-1]
    for _ in range(2):
        with pytest.raises(InputError, match="SHA-256"):
            hub_file.fetch()
    server.files[name] = BODY
    assert hub_file.fetch().read_bytes() == BODY


def test_cached_pinned_file_needs_no_network(hub_file, server):
    path = hub_file.fetch()
    server.files.clear()
    assert hub_file.fetch() == path


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("hf://owner/model", "main/b.bin"),
        (Path("hf://owner/model"), "main/b.bin"),
        ("hf://owner/model@v1.0", "v1.0/a.bin"),
        ("hf://owner/model/folder/c.bin", "main/folder/c.bin"),
    ],
)
def test_hub_address_resolves_to_file(address, file, server):
    server.files[f"owner/model/resolve/{file}"] = BODY
    assert resolve_local_path(address, "a.bin", "b.bin").read_bytes() == BODY


def test_invalid_or_missing_hub_address_raises(server):
    with pytest.raises(InputError, match="is hf://owner/name"):
        resolve_local_path("hf://model", "a.bin")
    with pytest.raises(InputError, match=r"Looked for a\.bin or b\.bin in hf://owner/model"):
        resolve_local_path("hf://owner/model", "a.bin", "b.bin")
