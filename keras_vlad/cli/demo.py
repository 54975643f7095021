"""The `keras-vlad demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from keras_vlad.specs.presets import RECOMMENDED_PRESET


def demo(
    out: Annotated[Path, Option(help="Output directory.")] = Path("keras-vlad-demo"),
    model: Annotated[str, Option(help="A place model of the zoo.")] = RECOMMENDED_PRESET,
) -> None:
    """Export a model, index sample images, search them, and plot the matches."""
    from keras_vlad.workflows.demo import run_demo

    print(run_demo(out, model))
