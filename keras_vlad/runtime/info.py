"""`ModelInfo`: the description that Keras, ONNX and classic models share."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self

from keras_vlad.core.errors import InputError
from keras_vlad.media.resize import ResizeRule


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A model's description. Exported files and indexes store it as JSON.

    Args:
        name: The preset, such as `"netvlad_vgg16"`, or the name of a user's own model.
        takes: The input: `"image"`; `"images"` or `"vectors"` for sets; `"arrays"` for anything else.
        dim: The descriptor's dimension.
        fingerprint: A hash of the computation. Descriptors are comparable only if it is equal.
        weights: The origin of the weights, as text.
        vocabulary: `"none"`, `"starter"` or `"fitted"`; empty if the pooling layer has no vocabulary.
        resize: How images are resized. With `None`, they are not.
        min_size: The shortest image side that the model accepts, in pixels.
        caution: A warning for everyone who runs the model, or an empty string.
        local: What the output `"local"` holds for verification: the backbone's `"patches"`, or `"keypoints"`
            with their positions. It is empty if the model has no such output.
        descriptor_weight: The weight of descriptor similarity in verification. Better models have more.
        threshold: The cosine similarity above which two faces are the same person, if it is known.
    """

    name: str
    takes: Literal["image", "images", "vectors", "arrays"]
    dim: int
    fingerprint: str
    weights: str = ""
    vocabulary: str = ""
    resize: ResizeRule | None = None
    min_size: int = 1
    caution: str = ""
    local: str = ""
    descriptor_weight: float = 2.0
    threshold: float | None = None

    def require_image_input(self) -> None:
        """Raises `InputError` unless the model takes images."""
        if self.takes not in ("image", "images"):
            method = "embed_sets" if self.takes == "vectors" else "run"
            raise InputError(f"{self.name} takes {self.takes}, not images. Call its `{method}` from Python.")

    def to_json(self) -> str:
        """Returns the fields as a JSON object."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Inverts `to_json`."""
        fields = json.loads(text)
        return cls(**fields | {"resize": fields["resize"] and ResizeRule(**fields["resize"])})

    def __str__(self) -> str:
        fields = {"weights": self.weights, "vocabulary": self.vocabulary, "images": self.resize}
        details = "".join(f"{key}: {value}; " for key, value in fields.items() if value)
        return f"{self.name} ({details}{self.dim} values). {self.caution}".rstrip()
