"""The result of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from keras_vlad.media.image_loading import ImageInput
from keras_vlad.workflows.reports import Curve, Report, Section

EXAMPLE_COUNT = 8
"""Number of rows in each section of a report."""


@dataclass(frozen=True)
class Rate:
    """A metric in [0, 1], with its JSON `key` and its display `label`."""

    key: str
    label: str
    value: float


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The rates, counts and report contents of an evaluation. `str` gives a table in percent."""

    title: str
    summary: str
    rates: Sequence[Rate]
    counts: dict[str, int]
    curve: Curve | None
    sections: Sequence[Section]

    @property
    def metrics(self) -> dict[str, float]:
        """Rates as fractions, and counts: `{"recall_at_1": 0.31, ..., "queries": 649}`."""
        return {rate.key: rate.value for rate in self.rates} | self.counts

    def write_report(self, path: Path, model_summary: str) -> None:
        """Writes the HTML report to `path`."""
        table = {rate.label: f"{rate.value:.1%}" for rate in self.rates}
        report = Report(self.title, [model_summary, self.summary], self.sections, table, self.curve)
        report.write(path)

    def __str__(self) -> str:
        width = max(len(rate.label) for rate in self.rates)
        return "\n".join([self.summary, *(f"{rate.label:{width}}  {rate.value:6.1%}" for rate in self.rates)])


def get_short_name(image: ImageInput) -> str:
    """Returns the last two path components, which identify an image without disclosing its full path."""
    return Path(*Path(str(image)).parts[-2:]).as_posix()
