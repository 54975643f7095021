"""The `keras-vlad share` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info


def share(
    model: options.Model,
    directory: Annotated[Path, Argument(help="Output directory for the model and its card.")],
    val: Annotated[list[Path] | None, Option(help="Evaluation data. May be repeated.")] = None,
    license: Annotated[str | None, Option(help="License of the weights, such as apache-2.0.")] = None,
) -> None:
    """Write a model repository for the Hugging Face hub, with metrics in its model card."""
    from keras_vlad.workflows.hub import save_for_hub

    # The card is public, so it shows only the last path component, and numbers duplicates.
    names = [path.resolve().name for path in val or []]
    names = [name if names.count(name) == 1 else f"{name} {n}" for n, name in enumerate(names, 1)]
    save_for_hub(model, directory, benchmarks=dict(zip(names, val or [], strict=True)), license=license)
    log_info(f"Wrote {directory}. To publish it, run: hf upload OWNER/NAME {directory}")
