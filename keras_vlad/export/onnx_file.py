"""Export to ONNX: converts and optimizes a model, validates the file, and then moves it to its path."""

import gc
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import keras
import onnx_ir as ir

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ExportError, InputError, make_unknown_name_error
from keras_vlad.core.output_guard import ONNX_MODEL, write_output
from keras_vlad.export.convert import convert_model
from keras_vlad.export.passes.graphs import save_model
from keras_vlad.export.passes.pipeline import optimize_model
from keras_vlad.export.precision_report import PrecisionReport, compare_with_float32
from keras_vlad.export.samples import (
    PARITY_SAMPLES,
    load_samples,
    make_nan_padding_cases,
    make_probes,
    make_synthetic_samples,
)
from keras_vlad.export.signature import Signature, disable_mixed_precision, infer_signature
from keras_vlad.models.fingerprint import hash_graph, hash_weights
from keras_vlad.runtime import Precision, Target
from keras_vlad.runtime.export_metadata import ExportMetadata
from keras_vlad.runtime.ort_session import CUDA, ORT_ERRORS, ExecutionProvider
from keras_vlad.runtime.parity import ParityReport, check
from keras_vlad.runtime.probes import Arrays


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    """The result of `to_onnx`. Print it for a summary.

    Args:
        path: The exported file.
        size: Its size in bytes.
        parity: The comparison with Keras, with one row per execution provider.
        tradeoff: For float16 and int8, the size, speed and retrieval accuracy relative to float32.
    """

    path: Path
    size: int
    parity: ParityReport
    tradeoff: PrecisionReport | None

    def __str__(self) -> str:
        parts = f"Wrote {self.path} ({self.size / 1e6:,.1f} MB).", self.parity, self.tradeoff
        return "\n\n".join(str(part) for part in parts if part)


def to_onnx(
    model: keras.Model,
    path: StrPath,
    *,
    target: Target = "portable",
    precision: Precision = "float32",
    photos: Any = None,
) -> ExportReport:
    """Exports `model` as one `.onnx` file, which is kept only if it runs and matches Keras.

    Args:
        model: A zoo model, or any Keras model. A single input of shape `(batch, height, width, 3)` is assumed
            to be RGB in 0-255.
        path: The output file. An existing file is replaced only if the export succeeds.
        target: `"cpu"` and `"cuda"` optimize the graph for that device. Every file runs on every provider.
        precision: The precision of the backbone; the pooling stays in float32. `"int8"` requires `photos`.
        photos: A directory or list of images for the parity check and int8 calibration. They are not stored
            in the file. For a model that takes no images, pass arrays: a batch, a list of samples, or a tuple
            or dict of those for several inputs.

    Raises:
        ExportError: If an operator cannot be converted, the file differs from Keras, or `precision` degrades
            retrieval.
    """
    _validate_options(target, precision, photos)
    signature, info = infer_signature(model, photos)
    with write_output(path, ONNX_MODEL) as temporary_path, disable_mixed_precision(model):
        samples = load_samples(photos, signature, info)
        probes = make_probes(signature, info, samples)
        cases = [(inputs, signature.run(inputs)) for inputs in samples[:PARITY_SAMPLES]]
        cases += make_nan_padding_cases(signature, probes[0])
        metadata = ExportMetadata(info=info, target=target, precision=precision, probes=probes)
        try:
            float32_path = _write_files(temporary_path, signature, model, metadata, samples)
            gc.collect()  # The graph has reference cycles, and onnxruntime is about to need its memory.
            parity, tradeoff = check(temporary_path, cases=cases), None
            if float32_path:
                use_cuda = target == "cuda" and any(row.provider == CUDA for row in parity.rows)
                provider = ExecutionProvider.from_device("cuda" if use_cuda else "cpu", tf32=True)
                samples = samples or make_synthetic_samples(probes[0])
                tradeoff = compare_with_float32(temporary_path, float32_path, samples, provider)
        except ExportError:
            raise
        except ORT_ERRORS as error:
            raise ExportError(f"{path} was not written: the converted model does not run. {error}") from error
        if tradeoff and not tradeoff.passed:
            reason = f"{precision} degrades retrieval. Use float32."
            raise ExportError(f"{path} was not written: {reason}\n{tradeoff}")
        if not parity.passed:
            raise ExportError(f"{path} was not written: the converted model differs from Keras.\n{parity}")
    return ExportReport(path=Path(path), size=Path(path).stat().st_size, parity=parity, tradeoff=tradeoff)


def _validate_options(target: str, precision: str, photos: Any) -> None:
    if target not in get_args(Target):
        raise make_unknown_name_error("target", target, get_args(Target))
    if precision not in get_args(Precision):
        raise make_unknown_name_error("precision", precision, get_args(Precision))
    if precision == "int8" and photos is None:
        raise InputError(
            "int8 requires calibration images. Pass 30 or more typical ones as `photos` (--photos)."
        )


def _write_files(
    path: Path, signature: Signature, model: keras.Model, metadata: ExportMetadata, samples: Sequence[Arrays]
) -> Path | None:
    """Converts and saves `model`. For float16 and int8, also saves a float32 file and returns its path."""
    graph = convert_model(signature, model)
    if not metadata.info.fingerprint:
        metadata = _add_custom_model_info(metadata, model, graph)
    graph.metadata_props.update(metadata.to_metadata())
    if metadata.precision == "float32":
        save_model(optimize_model(graph, metadata.target), path)
        return None

    float32_path = path.with_name(f"float32 {path.name}")
    save_model(optimize_model(graph.clone(), metadata.target), float32_path)
    if metadata.precision == "float16":
        extremes = make_synthetic_samples(metadata.probes[0])[-4:]
        graph = optimize_model(graph, metadata.target, "float16", [*samples[:PARITY_SAMPLES], *extremes])
    else:  # With enough samples, half are held out of calibration, so that the report also covers new inputs.
        graph = optimize_model(graph, metadata.target, "int8", samples[:: 2 if len(samples) >= 32 else 1])
        graph.metadata_props.update(_add_int8_fingerprint(metadata, graph).to_metadata())
    save_model(graph, path)
    return float32_path


def _add_int8_fingerprint(metadata: ExportMetadata, graph: ir.Model) -> ExportMetadata:
    """Hashes the quantized weights: int8 cannot share an index with float32 or with another calibration."""
    tensors = (value.const_value for value in graph.graph.initializers.values())
    digests = sorted(hashlib.sha256(tensor.tobytes()).digest() for tensor in tensors if tensor)
    fingerprint = hashlib.sha256(metadata.info.fingerprint.encode() + b"".join(digests)).hexdigest()[:32]
    return replace(metadata, info=replace(metadata.info, fingerprint=fingerprint))


def _add_custom_model_info(metadata: ExportMetadata, model: keras.Model, graph: ir.Model) -> ExportMetadata:
    """Fills in a custom model's `dim`, and a fingerprint of its operators and weights."""
    operators = " ".join(sorted(node.op_type for node in graph.graph))
    fingerprint = hash_weights(f"{metadata.info.resize} {operators} {hash_graph(model)}", model.weights)
    descriptors = next(iter(metadata.probes[0].expected.values()))
    return replace(metadata, info=replace(metadata.info, dim=descriptors[0].size, fingerprint=fingerprint))
