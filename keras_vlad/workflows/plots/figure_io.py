"""Creating Matplotlib figures, and saving them with the marker that allows a later overwrite."""

from pathlib import Path
from typing import TYPE_CHECKING

from keras_vlad.core.output_guard import GENERATOR_MARKER

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def create_figure(width: float, height: float) -> Figure:
    """Returns a figure with a constrained layout. The size is in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    """Writes `figure` to a temporary path from `write_output`, in the format of its extension."""
    if path.suffix.lower() == ".jpg":
        figure.savefig(path, pil_kwargs={"comment": GENERATOR_MARKER, "quality": 85})
    else:
        figure.savefig(path, metadata={"Creator": GENERATOR_MARKER})
