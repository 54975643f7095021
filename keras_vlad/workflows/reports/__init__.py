"""Self-contained HTML reports, with embedded images."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from PIL import Image

from keras_vlad.core.errors import ImageError
from keras_vlad.core.output_guard import GENERATOR_MARKER
from keras_vlad.media.image_loading import ImageInput, load_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.workflows.plots.figure_io import create_figure

_THUMBNAIL_RULE = ResizeRule("limit", 256, 256)


@dataclass(frozen=True)
class Tile:
    """One image, or the faces of a set, with a caption. `is_correct` sets its color."""

    images: Sequence[ImageInput]
    caption: str = ""
    is_correct: bool | None = None


@dataclass(frozen=True)
class Section:
    """Rows of tiles under a heading. The first tile of a row is its query."""

    heading: str
    rows: Sequence[Sequence[Tile]]


@dataclass(frozen=True)
class Curve:
    """Rates `y` in [0, 1], plotted in percent against `x`."""

    x: Sequence[float]
    y: Sequence[float]
    x_label: str
    y_label: str
    log_x: bool = False


@dataclass(frozen=True)
class Report:
    """The contents of a report, in order: notes, a table of metrics beside a curve, and image sections."""

    title: str
    notes: Sequence[str]
    sections: Sequence[Section]
    metrics: Mapping[str, str] | None = None
    curve: Curve | None = None

    def write(self, path: Path) -> None:
        """Writes the HTML file. Text is escaped, and an unreadable image becomes a placeholder."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__name__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters.update(encode_thumbnail=_encode_thumbnail, plot_curve=_plot_curve)
        text = environment.get_template("page.html").render(report=self, marker=GENERATOR_MARKER)
        path.write_text(text, "utf-8", errors="backslashreplace")


def _encode_thumbnail(image: ImageInput) -> str:
    """Returns a JPEG thumbnail as a data URL, or `""` if the image is unreadable."""
    buffer = io.BytesIO()
    try:
        Image.fromarray(load_image(image, _THUMBNAIL_RULE)).save(buffer, "JPEG", quality=80)
    except ImageError:
        return ""
    return _encode_data_url("image/jpeg", buffer)


def _plot_curve(curve: Curve) -> str:
    figure = create_figure(5.5, 3.4)
    axes = figure.add_subplot(xlabel=curve.x_label, ylabel=f"{curve.y_label} (%)", ylim=(0, 100))
    axes.plot(curve.x, [100 * rate for rate in curve.y], color="#1f6feb", linewidth=2, clip_on=False)
    axes.set_xscale("log" if curve.log_x else "linear")
    axes.margins(x=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return _encode_data_url("image/svg+xml", buffer)


def _encode_data_url(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
