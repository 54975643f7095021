"""The metadata that an exported file stores in its ONNX properties."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

import onnxruntime as ort

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.limits import ONNX_BYTES, check_file_size
from keras_vlad.runtime import Precision, Target
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.ort_session import ExecutionProvider, open_session
from keras_vlad.runtime.probes import Probe

FORMAT_VERSION = "1"


@dataclass(frozen=True, kw_only=True)
class ExportMetadata:
    """An exported file's metadata.

    Args:
        info: The model's description.
        target: The hardware that the graph was optimized for.
        precision: The backbone's precision.
        probes: The inputs and expected outputs of the parity check.
    """

    info: ModelInfo
    target: Target
    precision: Precision
    probes: tuple[Probe, ...]

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision) or not self.probes:
            raise ValueError("no probes, or an unknown precision")

    def to_metadata(self) -> dict[str, str]:
        """Returns the ONNX metadata properties."""
        return {
            "keras_vlad.format": FORMAT_VERSION,
            "keras_vlad.info": self.info.to_json(),
            "keras_vlad.target": self.target,
            "keras_vlad.precision": self.precision,
            "keras_vlad.probes": json.dumps([probe.to_dict() for probe in self.probes]),
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], path: StrPath) -> Self:
        """Inverts `to_metadata`. `path` names the file in errors."""
        version = metadata.get("keras_vlad.format")
        if version is None:
            raise InputError(f"{path} was not exported by keras-vlad. Create it with `keras-vlad export`.")
        if version != FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade keras-vlad."
            )
        try:
            return cls(
                info=ModelInfo.from_json(metadata["keras_vlad.info"]),
                target=metadata["keras_vlad.target"],
                precision=metadata["keras_vlad.precision"],
                probes=tuple(map(Probe.from_dict, json.loads(metadata["keras_vlad.probes"]))),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The metadata of {path} is damaged ({error!r}). Export it again.") from error


def open_exported_file(
    path: StrPath, provider: ExecutionProvider | None = None, *, threads: int | None = None
) -> tuple[ort.InferenceSession, ExportMetadata]:
    """Returns a session for an exported file, and its metadata."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Create one with `keras-vlad export`.")
    check_file_size(path, ONNX_BYTES)
    session = open_session(Path(path), provider, threads=threads)
    return session, ExportMetadata.from_metadata(session.get_modelmeta().custom_metadata_map, path)
