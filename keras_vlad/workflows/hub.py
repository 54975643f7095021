"""Writing a model repository for the Hugging Face hub."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from keras_vlad.core import output_guard
from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.core.output_guard import CLASSIC_MODEL, KERAS_MODEL, ONNX_MODEL, OutputKind, write_output
from keras_vlad.model_loader import open_model
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.workflows.evaluate import evaluate, read_benchmark
from keras_vlad.workflows.evaluation.result import Evaluation

_CARD_MARKER = f"<!-- {output_guard.GENERATOR_MARKER}. Delete this line, and it will not be written over. -->"
_MODEL_CARD = OutputKind("a model card", (".md",), lambda path: _CARD_MARKER in path.read_text("utf-8"))
_KIND_BY_SUFFIX = {".keras": KERAS_MODEL, ".onnx": ONNX_MODEL, ".npz": CLASSIC_MODEL}


def save_for_hub(
    model: StrPath | Embedder,
    directory: StrPath,
    *,
    benchmarks: Mapping[str, StrPath] | None = None,
    license: str | None = None,
) -> None:
    """Writes the files that `hf://owner/name` opens, and a model card. It uploads nothing.

    A zoo model is written as `model.keras` and `model.onnx`. Other files in `directory` are unchanged.

    Args:
        model: A model, or its name or file.
        directory: Output directory.
        benchmarks: Evaluation data by display name. The card contains no image, path or position.
        license: The hub's identifier for the license of the weights, such as `"apache-2.0"`.
    """
    embedder: Any = open_model(model)
    datasets = {name: read_benchmark(path, embedder.info) for name, path in (benchmarks or {}).items()}
    suffixes = [embedder.suffix] if embedder.suffix else [".keras", ".onnx"]
    with ExitStack() as stack:
        temporary_paths = {}
        for suffix, kind in _KIND_BY_SUFFIX.items():
            path = Path(directory, f"model{suffix}")
            if suffix in suffixes:
                temporary_paths[suffix] = stack.enter_context(write_output(path, kind))
            elif path.exists():
                raise InputError(f"{path} belongs to another model. Delete it, or choose another directory.")
        card_path = stack.enter_context(write_output(Path(directory, "README.md"), _MODEL_CARD))
        if ".keras" in suffixes:
            embedder.save(temporary_paths[".keras"], include_optimizer=False)
        standalone = embedder.to_standalone()
        with temporary_paths[standalone.suffix].open("wb") as file:
            standalone.write_to(file)
        results = {name: evaluate(standalone, dataset) for name, dataset in datasets.items()}
        card_path.write_text(_format_card(standalone.info, results, license), "utf-8", "backslashreplace")
    if not results:
        log_warning("The model card has no metrics, because no evaluation data was given.")


def _format_card(info: ModelInfo, results: Mapping[str, Evaluation], license: str | None) -> str:
    task = "image-feature-extraction"
    rates = [(name, rate) for name, result in results.items() for rate in result.rates]
    metrics = [EvalResult(task, name, name, rate.key, round(100 * rate.value, 1)) for name, rate in rates]
    header = ModelCardData(
        library_name="keras-vlad",
        license=license,
        pipeline_tag=task,
        model_name=info.name,
        eval_results=metrics or None,
    )
    blocks = [f"---\n{header.to_yaml()}\n---", _CARD_MARKER, f"# {_escape_markdown(info.name)}"]
    blocks += [_escape_markdown(str(info)), "Usage with keras-vlad, where `OWNER/NAME` is this repository:"]
    blocks += ["```sh\nkeras-vlad index hf://OWNER/NAME images --out map\nkeras-vlad search map a.jpg\n```"]
    for name, result in results.items():
        counts = ", ".join(f"{count:,} {key.replace('_', ' ')}" for key, count in result.counts.items())
        rows = "".join(f"\n| {rate.label} | {rate.value:.1%} |" for rate in result.rates)
        blocks += [f"## Results on {_escape_markdown(name)}", f"From `keras-vlad evaluate`: {counts}."]
        blocks += [f"| Metric | Value |\n|---|---|{rows}"]
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    """Returns `text` on one line, with Markdown and HTML markup escaped."""
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
