"""Atomic, cached downloads of models and weights."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from keras_vlad.core import hub_client
from keras_vlad.core.atomic_write import StrPath, atomic_write
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.core.progress import create_progress_bar

TIMEOUT_SECONDS = 30

_HUB_ADDRESS = re.compile(r"hf:/+(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w.-]+))?(/(?P<name>.+)|/)?")


class DownloadError(InputError):
    """A file is not in the cache, and cannot be downloaded."""


class CorruptFileError(InputError):
    """A weights file is truncated, corrupt or in another format."""


@dataclass(frozen=True)
class HubFile:
    """A file of a Hugging Face repository, cached in the hub cache.

    Args:
        repository: `owner/name`.
        name: Path of the file in the repository.
        revision: A commit, which pins the content, or a branch or tag.
        sha256: Expected checksum, if known. A download that does not match is deleted.
    """

    repository: str
    name: str = "model.safetensors"
    revision: str = "main"
    sha256: str = ""

    def fetch(self, *, force: bool = False) -> Path:
        """Returns the local path. Contacts the hub only on a cache miss, for a branch, or with `force`."""
        cached_path = self.find_cached_path()
        try:
            path = hub_client.download_file(
                self.repository, self.name, self.revision, is_cached=bool(cached_path), force=force
            )
            if self.sha256 and (force or path != cached_path):
                _verify_checksum(path, self.sha256)
        except Exception as error:  # The errors of the hub and of its HTTP client share no base class.
            message = f"Cannot download {self} ({hub_client.format_error(error)})."
            if hub_client.get_status_code(error) not in (401, 404):
                message += (
                    f" Download https://huggingface.co/{self.repository}/resolve/{self.revision}/{self.name} "
                    "on another machine, and pass its path instead."
                )
            raise DownloadError(message) from error
        return path

    def find_cached_path(self) -> Path | None:
        """Returns the cached file, or `None`. It makes no request."""
        return hub_client.find_cached_file(self.repository, self.name, self.revision)

    def __str__(self) -> str:
        return self.repository if self.name == "model.safetensors" else f"{self.repository}/{self.name}"


@dataclass(frozen=True)
class WebFile:
    """A file at a URL, cached in `$KERAS_HOME/keras_vlad` (default: `~/.keras/keras_vlad`).

    `sha256` is its expected checksum, or the prefix of it that the publisher states.
    """

    url: str
    sha256: str = ""

    def fetch(self, *, force: bool = False) -> Path:
        """Returns the local path. Downloads the file only on a cache miss, or with `force`."""
        path = self._get_cache_path()
        if path.is_file() and not force:
            return path
        with atomic_write(path) as temporary_path:
            try:
                self._download(temporary_path)
            except OSError as error:
                raise DownloadError(
                    f"Cannot download {self.url} ({error}). Download it on another machine, and put it at "
                    f"{path} or pass its path as `weights`."
                ) from error
        return path

    def find_cached_path(self) -> Path | None:
        """Returns the cached file, or `None`. It makes no request."""
        return path if (path := self._get_cache_path()).is_file() else None

    def _get_cache_path(self) -> Path:
        return Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras_vlad", str(self)).expanduser()

    def _download(self, path: Path) -> None:
        # `urllib.request.urlretrieve` has no timeout. `keras.utils.get_file` imports Keras, and writes
        # to the final path, so a killed process leaves a truncated file in the cache.
        import urllib.request  # Imported lazily: it is slow, and search never downloads.
        from http.client import HTTPException

        try:
            with urllib.request.urlopen(self.url, timeout=TIMEOUT_SECONDS) as response:
                progress = create_progress_bar(f"Downloading {self}", (response.length or 0) >> 20, "MB")
                with progress, path.open("wb") as file:
                    while chunk := response.read(1 << 20):
                        file.write(chunk)
                        progress.update()
                if response.length:
                    raise OSError(f"the response is truncated by {response.length} bytes")
        except HTTPException as error:
            raise OSError(repr(error)) from error
        _verify_checksum(path, self.sha256)

    def __str__(self) -> str:
        return self.url.rpartition("/")[2]


def fetch_and_read[T](file: HubFile | WebFile, read: Callable[[Path], T]) -> T:
    """Returns `read(file.fetch())`. If the cached copy is corrupt, downloads it once more."""
    try:
        return read(file.fetch())
    except CorruptFileError:
        log_info(f"The cached copy of {file} is corrupt. Downloading it again.")
        return read(file.fetch(force=True))


def is_hub_address(path: object) -> bool:
    """Returns whether `path` is an `hf://` address, whose slashes `pathlib` may have collapsed."""
    return str(path).replace("\\", "/").startswith("hf:/")


def resolve_local_path(path: StrPath, *default_names: str) -> StrPath:
    """Returns `path`, or the downloaded file if `path` is `hf://owner/name[@revision][/file]`.

    An address without a file resolves to the first of `default_names` that the repository contains.
    """
    if not is_hub_address(path):
        return path
    if not (address := _HUB_ADDRESS.fullmatch(str(path).replace("\\", "/"))):
        raise InputError(f"A hub address is hf://owner/name[@revision][/file]. Received: {path}.")
    repository, revision = address["repository"], address["revision"] or "main"
    names = [address["name"]] if address["name"] else default_names
    files = [HubFile(repository, name, revision) for name in names]
    cached_paths = [file.find_cached_path() for file in files]
    fallback_path = None if cached_paths[0] else next(filter(None, cached_paths), None)
    # During an outage, the client would retry each uncached name before it reached the cached one.
    if fallback_path and not hub_client.is_hub_available(repository, names[0], revision):
        return fallback_path
    failures = []
    for file in files:
        try:
            return file.fetch()
        except DownloadError as error:
            if hub_client.is_outage(error):
                raise
            failures.append(error)
    failure = min(failures, key=lambda error: hub_client.get_status_code(error) == 404)  # Prefers 401 or 403.
    raise DownloadError(f"Looked for {' or '.join(names)} in {path}. {failure}") from failure


def _verify_checksum(path: Path, sha256: str) -> None:
    """Deletes `path` and raises, unless its checksum starts with `sha256`."""
    try:
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
        if not actual.startswith(sha256):
            raise OSError(f"SHA-256 mismatch: expected {sha256}, actual {actual}")
    except BaseException:  # Including `KeyboardInterrupt`: a cached file is assumed to be verified.
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise
