"""The parity check: compares an exported file's outputs, on this machine's providers, with Keras'."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import DeviceError
from keras_vlad.runtime.export_metadata import open_exported_file
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.openvino_model import OPENVINO_ERRORS, OpenVinoModel, should_try_openvino
from keras_vlad.runtime.ort_session import CPU, CUDA, DEVICES, ORT_ERRORS, ExecutionProvider, open_session
from keras_vlad.runtime.probes import Arrays, make_inputs, subsample_local_features

MAX_DISTANCES = {"float32": 1e-3, "tf32": 5e-2, "float16": 1e-1, "int8": 0.9}
"""The largest L2 distance between unit descriptors that passes, for each precision."""

_SKIPPED_PROVIDERS = ("Azure", "Tensorrt", "NvTensorRT")
"""Azure calls remote models. TensorRT takes minutes to start, and needs its own libraries."""

_COLUMN_NAMES = "Provider,Arithmetic,L2 distance,Limit,Largest difference,Cosine,Order,Verdict"

ParityCase = tuple[Arrays, Arrays]
"""A batch of inputs, and Keras' outputs for it."""

type _RowPair = tuple[np.ndarray, np.ndarray]  # One sample's actual and expected output, flattened.


@dataclass(frozen=True, kw_only=True)
class ParityResult:
    """The worst-case comparison of one provider's outputs with Keras'.

    Args:
        provider: The provider that actually ran.
        arithmetic: `"float32"`, `"tf32"`, `"float16"` or `"int8"`.
        distance: The L2 distance between rows, relative to the output's longest row.
        limit: The largest `distance` that passes.
        difference: The absolute difference between single descriptor values.
        cosine: The cosine similarity between descriptors.
        same_order: Whether each input ranks the others as in Keras, apart from near ties.
    """

    provider: str
    arithmetic: str
    distance: float
    limit: float
    difference: float
    cosine: float
    same_order: bool

    @property
    def passed(self) -> bool:
        """Whether the distance is within the limit and the ranking is unchanged."""
        return self.distance <= self.limit and self.same_order


@dataclass(frozen=True)
class ParityReport:
    """A row for each provider that ran, and the reason for each installed provider that was skipped."""

    info: ModelInfo
    rows: tuple[ParityResult, ...]
    skipped: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the CPU and CUDA rows pass. Others choose their own precision, and do not count."""
        return all(row.passed for row in self.rows if row.provider in DEVICES.values())

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as JSON-serializable values."""
        rows = [asdict(row) | {"passed": row.passed} for row in self.rows]
        return {"model": self.info.name, "passed": self.passed, "rows": rows, "skipped": self.skipped}

    def __str__(self) -> str:
        table = [_COLUMN_NAMES.split(","), *map(_format_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, cells, widths, strict=True)) + " |" for cells in table]
        return "\n".join(lines + [f"\n{reason}" for reason in self.skipped])


def check(
    path: StrPath, *, device: str | None = None, cases: Sequence[ParityCase] | None = None
) -> ParityReport:
    """Runs the probes stored in an exported file, and compares the outputs with Keras' stored outputs.

    Args:
        path: A file from `to_onnx`.
        device: `None` tries every installed provider except TensorRT. `"cpu"` tries only the CPU. `"cuda"`
            adds CUDA, with TF32 off and on, and raises `DeviceError` if it is unavailable.
        cases: More inputs, with their expected outputs. With neither `cases` nor `device`, a file that
            `Encoder` would move to OpenVINO is checked there too.
    """
    path, providers = Path(path), _list_other_providers(device)
    session, metadata = open_exported_file(path)
    probe_cases = [(make_inputs(probe.input_specs), probe.expected) for probe in metadata.probes]
    all_cases, precision = [*probe_cases, *(cases or ())], metadata.precision
    rows, skipped = [_check_session(session, all_cases, precision)], []
    if device is None and cases is None and should_try_openvino(metadata, path.stat().st_size):
        # The second probe may need resizing, which OpenVINO does differently. After an error, `Encoder`
        # stays in onnxruntime too.
        with suppress(*OPENVINO_ERRORS):
            rows.append(_check_openvino(path, probe_cases[0], precision))
    for provider in providers:
        is_tf32_off = provider == ExecutionProvider(CUDA)
        if is_tf32_off and precision != "float32":
            continue
        arithmetic = "tf32" if precision == "float32" and not is_tf32_off else precision
        try:
            rows.append(_check_session(open_session(path, provider), all_cases, arithmetic))
        except ORT_ERRORS as error:
            if device:
                raise DeviceError(str(error)) from error
            skipped.append(f"Not checked: {provider.name}. {error}")
    return ParityReport(metadata.info, tuple(rows), tuple(dict.fromkeys(skipped)))


def compare_outputs(
    run: Callable[[Arrays], Arrays], cases: Sequence[ParityCase], *, provider: str, arithmetic: str
) -> ParityResult:
    """Compares `run(inputs)` with each case's expected outputs. A NaN or a wrong shape fails."""
    pairs: dict[str, list[_RowPair]] = {name: [] for name in cases[0][1]}
    for inputs, expected in cases:
        actual = run(inputs)
        if any(actual[name].shape != expected[name].shape for name in expected):
            actual = subsample_local_features(actual)  # As in the stored probes.
        for name, output_pairs in pairs.items():
            output_pairs += _pair_rows(actual[name], expected[name])
    limit, descriptors = MAX_DISTANCES[arithmetic], next(iter(pairs.values()))
    cosines = [
        _normalize(actual) @ _normalize(expected) for actual, expected in descriptors if expected.any()
    ]
    return ParityResult(
        provider=provider,
        arithmetic=arithmetic,
        distance=float(np.max([_compute_max_distance(output_pairs) for output_pairs in pairs.values()])),
        limit=limit,
        difference=float(np.max([np.abs(actual - expected).max() for actual, expected in descriptors])),
        cosine=float(np.min(cosines, initial=1)),
        same_order=_has_same_ranking(descriptors, limit),
    )


def _check_session(
    session: ort.InferenceSession, cases: Sequence[ParityCase], arithmetic: str
) -> ParityResult:
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return compare_outputs(run, cases, provider=session.get_providers()[0], arithmetic=arithmetic)


def _check_openvino(path: Path, case: ParityCase, arithmetic: str) -> ParityResult:
    (images,), names = case[0].values(), list(case[1])
    outputs = dict(zip(names, OpenVinoModel(path, images.shape).run(names, images), strict=True))
    return compare_outputs(lambda _: outputs, [case], provider="OpenVINO", arithmetic=arithmetic)


def _list_other_providers(device: str | None) -> list[ExecutionProvider]:
    """Returns the providers to check after the CPU."""
    names = [ExecutionProvider.from_device(device).name] if device else ort.get_available_providers()
    return [
        ExecutionProvider(name, tf32)
        for name in names
        if name != CPU and not name.startswith(_SKIPPED_PROVIDERS)
        for tf32 in ((False, True) if name == CUDA else (False,))
    ]


def _format_cells(row: ParityResult) -> list[str]:
    numbers = f"{row.distance:.1e}", f"{row.limit:g}", f"{row.difference:.1e}", f"{row.cosine:.6f}"
    verdicts = "same" if row.same_order else "changed", "pass" if row.passed else "FAIL"
    return [row.provider, row.arithmetic, *numbers, *verdicts]


def _pair_rows(actual: np.ndarray, expected: np.ndarray) -> list[_RowPair]:
    if actual.shape != expected.shape:
        actual = np.full(expected.shape, np.nan)
    rows = (array.astype(float).reshape(len(array), -1) for array in (actual, expected))
    return list(zip(*rows, strict=True))


def _compute_max_distance(pairs: Sequence[_RowPair]) -> float:
    scale = max(np.linalg.norm(expected) for _, expected in pairs) or 1
    return float(np.max([np.linalg.norm(actual - expected) for actual, expected in pairs]) / scale)


def _has_same_ranking(pairs: Sequence[_RowPair], tie_margin: float) -> bool:
    """Returns whether each row ranks all rows in the expected order, for gaps above `tie_margin`."""
    comparable = [pair for pair in pairs if pair[0].size == pairs[0][0].size]
    descriptors = (np.array([*map(_normalize, rows)]) for rows in zip(*comparable, strict=True))
    actual, expected = (rows @ rows.T for rows in descriptors)
    ranks_higher = expected[:, :, None] > expected[:, None, :] + tie_margin
    return bool((actual[:, :, None] > actual[:, None, :])[ranks_higher].all())


def _normalize(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
