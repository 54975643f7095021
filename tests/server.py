"""A web server on loopback, for the tests of downloads."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

COMMIT = "0" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = self.server.files.get(self.path[1:])
        self.server.requests.append(self)
        self.send_response(self.server.status_code or (404 if body is None else 200))
        if self.server.error_code:
            self.send_header("X-Error-Code", self.server.error_code)
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", f'"{hash(body)}"')  # The hub's client needs these two.
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.server.downloads += self.path[1:] in self.server.files
        self.wfile.write(self.do_HEAD()[: self.server.cut_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the bytes in `.files` at `.url`, up to `.cut_at`, to a client whose cache is empty.

    It stands in for the hub too, whose files are named `owner/name/resolve/revision/file`.
    `.status_code` and `.error_code` override every response, and `.requests` records the requests.
    """
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.downloads, server.cut_at = {}, 0, None
        server.requests, server.status_code, server.error_code = [], None, None
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
