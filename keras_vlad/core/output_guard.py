"""Protection of user-specified output paths.

An output may replace only a previous output of the same kind. Kinds are detected from the content, so the
check also works for files copied from another machine.
"""

import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from keras_vlad.core.atomic_write import StrPath, atomic_write
from keras_vlad.core.errors import InputError

GENERATOR_MARKER = "Written by keras-vlad"
"""Stored in every output whose format has a comment or metadata field."""

NPY_HEADER_BYTES = 320
"""`.npy` has no comment field, so this header length is the marker. NumPy writes 128 bytes."""

_SCAN_BYTES = 2**16
_SAVED_MODEL_ENTRIES = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "assets.extra"}


@dataclass(frozen=True)
class OutputKind:
    """A kind of output.

    Args:
        name: Name in error messages, with its article.
        suffixes: Allowed file extensions. Empty allows any.
        is_generated: Returns whether an existing file is an output of this kind.
    """

    name: str
    suffixes: tuple[str, ...]
    is_generated: Callable[[Path], bool]


@contextmanager
def write_output(path: StrPath, kind: OutputKind, *, inputs: Iterable[object] = ()) -> Iterator[Path]:
    """Yields a temporary path, and renames it to `path` if the block succeeds.

    Enter the block before any long computation, so that `check_output` rejects an invalid path early.
    """
    check_output(path, kind, inputs=inputs)
    with atomic_write(path) as temporary_path:
        yield temporary_path


def write_optional_output(
    path: StrPath | None, kind: OutputKind, *, inputs: Iterable[object] = ()
) -> AbstractContextManager[Path | None]:
    """Returns `write_output`, or a context that yields `None` if `path` is `None`."""
    return nullcontext() if path is None else write_output(path, kind, inputs=inputs)


def check_output(path: StrPath, kind: OutputKind, *, inputs: Iterable[object] = ()) -> None:
    """Checks that an output of `kind` may be written to `path`. `inputs` that are not paths are ignored.

    Raises:
        InputError: `path` has the wrong extension, is one of `inputs`, or exists and is not of this kind.
    """
    target = Path(path)
    if target.exists():
        if any(_is_same_file(target, source) for source in inputs):
            raise InputError(f"{path} is one of the inputs, so it is not replaced. Choose another path.")
        if not _is_replaceable(target, kind):
            raise InputError(
                f"{path} exists, and is not {kind.name} that keras-vlad wrote, so it is not replaced. "
                "Choose another path, or delete it first."
            )
    if kind.suffixes and target.suffix.lower() not in kind.suffixes:
        raise InputError(f"The path of {kind.name} ends in {' or '.join(kind.suffixes)}. Received: {path}.")


def _is_same_file(target: Path, source: object) -> bool:
    with suppress(OSError, ValueError):
        return isinstance(source, str | Path) and target.samefile(source)
    return False


def _is_replaceable(target: Path, kind: OutputKind) -> bool:
    if not (target.is_dir() if kind is SAVED_MODEL else target.is_file()):
        return False
    with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile):
        return (target.is_file() and not target.stat().st_size) or kind.is_generated(target)
    return False


def _read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SCAN_BYTES)


def _has_marker(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _SCAN_BYTES))  # A PDF has its metadata at the end.
        return GENERATOR_MARKER.encode() in _read_head(path) + file.read()


def _has_zip_text(member_name: str, text: bytes, path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return text in archive.read(member_name)


def _is_descriptor_file(path: Path) -> bool:
    if (head := _read_head(path)).startswith(b"\x93NUMPY"):
        return head.find(b"\n") == NPY_HEADER_BYTES - 1
    return _has_marker(path)


def _is_onnx_export(path: Path) -> bool:
    belongs_to_index = path.stem == "model" and path.with_name("index.json").exists()
    return b"keras-vlad" in _read_head(path)[:64] and not belongs_to_index


def _is_pair_list(path: Path) -> bool:
    with path.open("rb") as lines:
        return all(re.fullmatch(rb"\S+\.[A-Za-z]{3,4} \S+\.[A-Za-z]{3,4}\n", line) for line in lines)


def _is_saved_model(path: Path) -> bool:
    names = {entry.name for entry in path.iterdir()}
    has_metadata = (path / "assets.extra" / "keras_vlad.json").exists()
    return not names or (names <= _SAVED_MODEL_ENTRIES and has_metadata)


_is_checkpoint = partial(_has_zip_text, "header.npy", '"history"'.encode("utf-32-le"))
_is_classic_model = partial(_has_zip_text, "header.npy", '"pooling"'.encode("utf-32-le"))

CHECKPOINT = OutputKind("a training checkpoint", (), _is_checkpoint)
CLASSIC_MODEL = OutputKind("a classic model", (".npz",), _is_classic_model)
DESCRIPTORS = OutputKind("a descriptor file", (".npy", ".h5"), _is_descriptor_file)
ONNX_MODEL = OutputKind("an ONNX file", (), _is_onnx_export)
KERAS_MODEL = OutputKind("a model", (".keras",), partial(_has_zip_text, "config.json", b'"keras_vlad>'))
PAIR_LIST = OutputKind("a pair list", (), _is_pair_list)
FIGURE = OutputKind("a figure", (".png", ".jpg", ".pdf", ".svg"), _has_marker)
REPORT = OutputKind("a report", (".html", ".htm"), _has_marker)
SAVED_MODEL = OutputKind("a SavedModel", (), _is_saved_model)
