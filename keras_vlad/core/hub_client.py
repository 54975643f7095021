"""Calls to the Hugging Face client, with bounded timeouts and errors that keep their cause."""

import threading
from pathlib import Path

from keras_vlad.core.errors import InputError

CACHED_TIMEOUT_SECONDS = 3  # How long to wait for a branch's latest commit before using the cached file.
MIN_TIMEOUT_SECONDS = 30  # A mirror may download a whole file before it responds to the first request for it.
MAX_TIMEOUT_SECONDS = 3600  # Sockets reject very large timeouts with `OverflowError`.

_SETTINGS_LOCK = threading.Lock()

_ADVICE_BY_STATUS = {
    401: "the repository is private or does not exist, or the token is invalid. Check the name, and log in "
    "with `hf auth login` or set HF_TOKEN",
    403: "access is denied. Check the permissions of the token, and of any proxy or mirror",
    404: "the repository, revision or file does not exist. Check the address",
    429: "the rate limit is exceeded. Retry later, or log in with `hf auth login`",
}
_GATED_ADVICE = (
    "the repository is gated. Request access on its page, and log in with `hf auth login` or set HF_TOKEN"
)


def download_file(repository: str, name: str, revision: str, *, is_cached: bool, force: bool) -> Path:
    """Calls `hf_hub_download`, with a short metadata timeout if a cached copy can be used instead."""
    from huggingface_hub import constants, hf_hub_download

    # `HF_HUB_ETAG_TIMEOUT` overrides the `etag_timeout` argument, so the client's constants are set too.
    with _SETTINGS_LOCK:
        configured_timeouts = constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT
        etag_timeout, download_timeout = (
            min(max(timeout, MIN_TIMEOUT_SECONDS), MAX_TIMEOUT_SECONDS) for timeout in configured_timeouts
        )
        if is_cached and not force:
            etag_timeout = CACHED_TIMEOUT_SECONDS
        constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT = etag_timeout, download_timeout
        try:
            path = hf_hub_download(
                repository, name, revision=revision, force_download=force, etag_timeout=etag_timeout
            )
        finally:
            constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT = configured_timeouts
    return Path(path)


def find_cached_file(repository: str, name: str, revision: str) -> Path | None:
    """Returns the file's path in the hub cache, or `None`. It makes no request."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, name, revision=revision)
    except ValueError as error:
        raise InputError(f"Invalid hub address hf://{repository}@{revision}/{name}. {error}") from error
    return Path(path) if isinstance(path, str) else None


def is_hub_available(repository: str, name: str, revision: str) -> bool:
    """Returns whether one request for the file's metadata gets a timely response with a status below 429."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, name, revision=revision), timeout=CACHED_TIMEOUT_SECONDS)
    except Exception as error:  # The errors of the hub and of its HTTP client share no base class.
        return not is_outage(error)
    return True


def is_outage(error: BaseException) -> bool:
    """Returns whether `error` applies to any request: no response, a rate limit or a server error."""
    status_code = get_status_code(error)
    return status_code is None or status_code >= 429


def get_status_code(error: BaseException) -> int | None:
    """Returns the HTTP status code that caused `error`, if there was a response."""
    return getattr(getattr(_find_root_error(error), "response", None), "status_code", None)


def format_error(error: BaseException) -> str:
    """Returns the cause of a failed download and, for an HTTP status, what to do about it."""
    from huggingface_hub.errors import GatedRepoError

    root_error, status_code = _find_root_error(error), get_status_code(error)
    if status_code is None:
        return str(root_error).strip().partition("\n")[0].rstrip(".") or type(root_error).__name__
    advice = _ADVICE_BY_STATUS.get(status_code, "the hub could not serve the request. Retry later")
    return f"HTTP {status_code}: {_GATED_ADVICE if isinstance(root_error, GatedRepoError) else advice}"


def _find_root_error(error: BaseException) -> BaseException:
    """Returns the first error in the `__cause__` chain that has an HTTP response, or else the last one."""
    while error.__cause__ and not hasattr(error, "response"):
        error = error.__cause__
    return error
