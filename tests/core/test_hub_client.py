"""Timeouts, errors and telemetry of hub downloads, against a mock hub on loopback."""

import os
import re
import subprocess
import sys

import pytest
from huggingface_hub import constants

from keras_vlad.core import hub_client
from keras_vlad.core.downloads import HubFile, resolve_local_path
from keras_vlad.core.errors import InputError


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_very_large_timeout_does_not_overflow_and_is_restored(setting, server, monkeypatch):
    monkeypatch.setattr(constants, setting, 10**12)
    server.files["owner/model/resolve/main/a.bin"] = b"weights"
    for _ in range(2):
        assert HubFile("owner/model", "a.bin").fetch().read_bytes() == b"weights"
    assert getattr(constants, setting) == 10**12


@pytest.mark.parametrize(
    ("status_code", "error_code", "expected"),
    [
        (401, "GatedRepo", "HTTP 401: the repository is gated.*hf auth login"),
        (403, "GatedRepo", "HTTP 403: the repository is gated"),
        (401, None, "HTTP 401: the repository is private or does not exist.*HF_TOKEN"),
        (403, None, "HTTP 403: access is denied"),
        (404, "RepoNotFound", "HTTP 404: .* does not exist"),
        (404, "RevisionNotFound", "HTTP 404: .* does not exist"),
        (404, "EntryNotFound", "HTTP 404: .* does not exist"),
    ],
)
def test_error_keeps_its_cause_and_is_not_retried(status_code, error_code, expected, server):
    server.status_code, server.error_code = status_code, error_code
    with pytest.raises(InputError, match=expected):
        resolve_local_path("hf://owner/model", "a.bin")
    assert len(server.requests) == 1


def test_forced_download_keeps_the_cause(server):
    server.status_code = 403
    with pytest.raises(InputError, match="HTTP 403"):
        HubFile("owner/model").fetch(force=True)


@pytest.mark.parametrize("repository", ["owner/a--b", "owner/model.git", "-owner/..", "owner/" + "a" * 200])
def test_invalid_repository_name_is_an_input_error(repository, server):
    with pytest.raises(InputError, match="Invalid hub address"):
        resolve_local_path(f"hf://{repository}", "a.bin")
    assert not server.requests


@pytest.mark.parametrize("name", ["a.bin", "b.bin"])
@pytest.mark.parametrize("outage", ["status 503", "connection refused", "no response"])
def test_cached_repository_opens_without_retries_during_an_outage(name, outage, server, monkeypatch):
    server.files[f"owner/model/resolve/main/{name}"] = b"weights"
    expected = resolve_local_path("hf://owner/model", "a.bin", "b.bin")
    monkeypatch.setattr(hub_client, "CACHED_TIMEOUT_SECONDS", 0.2)
    retry_delays = []
    monkeypatch.setattr("time.sleep", retry_delays.append)
    server.status_code = 503
    if outage != "status 503":
        server.shutdown()
    if outage == "connection refused":
        server.server_close()
    assert resolve_local_path("hf://owner/model", "a.bin", "b.bin") == expected
    assert not retry_delays


def test_preferred_file_replaces_a_cached_alternative_once_it_is_published(server):
    for name in "b.bin", "a.bin":
        server.files[f"owner/model/resolve/main/{name}"] = name.encode()
        assert resolve_local_path("hf://owner/model", "a.bin", "b.bin").read_text() == name


def test_outage_with_an_empty_cache_tries_only_the_first_name(server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    server.status_code = 503
    with pytest.raises(InputError, match="HTTP 503"):
        resolve_local_path("hf://owner/model", "a.bin", "b.bin")
    assert {request.path for request in server.requests} == {"/owner/model/resolve/main/a.bin"}


@pytest.mark.parametrize(
    "imports", ["keras_vlad, huggingface_hub.constants", "huggingface_hub.constants, keras_vlad"]
)
@pytest.mark.parametrize(
    ("user_setting", "expected"), [({}, "True"), ({"HF_HUB_DISABLE_TELEMETRY": "0"}, "False")]
)
def test_telemetry_is_off_unless_the_user_enables_it(imports, user_setting, expected):
    environment = {
        name: value for name, value in os.environ.items() if not re.search("TELEMETRY|TRACK", name)
    }
    program = f"import {imports}; print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY)"
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=environment | user_setting, text=True
    )
    assert output.strip() == expected
