"""The typed form of the manifest's `about` object."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from keras_vlad.runtime.info import ModelInfo

Measure = Literal["cosine", "margin", "verified"]
"""The kind of confidence: cosine similarity, its margin over other entries, or verification probability."""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A match threshold and the rates that it was fitted for.

    Args:
        threshold: The confidence that a match must exceed.
        false_accept_rate: The fraction of queries of unknown places or people that may be accepted.
        true_accept_rate: The fraction of known queries whose top match was correct and accepted, if any.
        size: The entry count at calibration. More entries raise the false-accept rate.
        measure: The kind of confidence that `threshold` applies to. Always the cosine in format 1.
        unverified_threshold: Replaces a `"verified"` threshold in searches without verification.
    """

    threshold: float
    false_accept_rate: float
    true_accept_rate: float | None
    size: int
    measure: Measure = "cosine"
    unverified_threshold: float | None = None

    def accepts(
        self, cosines: np.ndarray, margins: np.ndarray, confidences: np.ndarray, verified: np.ndarray
    ) -> np.ndarray:
        """Returns which `(queries, top)` candidates pass. `verified` is a `(queries,)` boolean mask."""
        if self.unverified_threshold is None:
            return (cosines if self.measure == "cosine" else margins) > self.threshold
        return confidences > np.where(verified, self.threshold, self.unverified_threshold)[:, None]

    def __str__(self) -> str:
        text = f"threshold {self.threshold:.3f} for a false-accept rate of {100 * self.false_accept_rate:g}%"
        rate = self.true_accept_rate
        return text if rate is None else f"{text}; true-accept rate {rate:.1%}"


@dataclass(frozen=True, kw_only=True)
class IndexMetadata:
    """The model, options and calibration of an index. A field that is `None` is absent from the JSON.

    Args:
        model: File name of the bundled model.
        info: The model's `ModelInfo` as JSON text.
        bgr: Whether arrays passed to the model are in BGR order. Absent means `False`.
        sets: Whether each person is pooled into one entry. See `migrations.infer_sets` if absent.
        verify: Whether local features are stored. Absent in format 1, which has none until updated.
        detector: Hash of the face detector, or `"default"`. Absent means that images are cropped faces.
        calibration: The match threshold.
        verification_harms: Whether verification was measured to lower accuracy, and is disabled.
        home: The directory that the index was last saved to. If it differs, the index has moved.
        unknown_fields: Keys written by another release. They are preserved.
    """

    model: str | None = None
    info: str | None = None
    bgr: bool | None = None
    sets: bool | None = None
    verify: bool | None = None
    detector: str | None = None
    calibration: Calibration | None = None
    verification_harms: bool | None = None
    home: str | None = None
    unknown_fields: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def model_info(self) -> ModelInfo | None:
        """The parsed `info`, or `None` if the index has no model."""
        return None if self.info is None else ModelInfo.from_json(self.info)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Parses the manifest's `about` object."""
        unknown_fields = dict(values)
        known = {name: unknown_fields.pop(name) for name in cls.__dataclass_fields__ if name in values}
        if known.get("calibration"):
            known["calibration"] = Calibration(**known["calibration"])
        return cls(**known, unknown_fields=unknown_fields)

    def to_dict(self) -> dict[str, Any]:
        """Returns the manifest's `about` object."""
        values = {name: value for name, value in asdict(self).items() if value is not None}
        unknown_fields = values.pop("unknown_fields")
        return values | unknown_fields
