"""Synthetic inputs for the parity check. A file stores their specifications, and none of the user's data."""

import base64
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

Arrays = dict[str, np.ndarray]
"""A model's inputs or outputs by name, each with the batch as its first axis."""

_STORED_LOCAL_VALUES = 512


@dataclass(frozen=True)
class InputSpec:
    """The specification of one input array, which is identical on every machine.

    Args:
        kind: `"pictures"` are synthetic images; in a batch of four or more, the last two are black and white.
            `"weights"` are a set's member weights, some of them 0 for padding. `"noise"` is for other inputs.
        shape: The shape of the whole batch.
        dtype: The NumPy dtype's name.
    """

    kind: Literal["pictures", "weights", "noise"]
    shape: tuple[int, ...]
    dtype: str

    def make_array(self) -> np.ndarray:
        """Returns the array."""
        random = np.random.RandomState(self.shape)  # The only generator whose stream NumPy never changes.
        if self.kind == "pictures":
            values = make_synthetic_images(int(np.prod(self.shape[:-3])), *self.shape[-3:-1]).reshape(
                self.shape
            )
            if len(values) >= 4:
                values[-2], values[-1] = 0, 255
        elif self.kind == "weights":
            values = random.uniform(0.2, 1, self.shape)
            values[::2, -1] = 0
        elif np.dtype(self.dtype).kind == "f":
            values = random.standard_normal(self.shape)
        else:
            values = random.randint(2, size=self.shape)  # Valid as flags, counts and token ids.
        return values.astype(self.dtype)


@dataclass(frozen=True)
class Probe:
    """One batch of inputs, as specifications by name, and Keras' float32 outputs for it."""

    input_specs: dict[str, InputSpec]
    expected: Arrays

    def to_dict(self) -> dict[str, Any]:
        """Returns the probe as JSON-serializable values, with the outputs in base64."""
        expected = {
            name: {"shape": values.shape, "data": base64.b64encode(values.astype("<f4").tobytes()).decode()}
            for name, values in subsample_local_features(self.expected).items()
        }
        return {
            "recipes": {name: vars(spec) for name, spec in self.input_specs.items()},
            "expected": expected,
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Inverts `to_dict`."""
        specs = {
            name: InputSpec(spec["kind"], tuple(spec["shape"]), spec["dtype"])
            for name, spec in fields["recipes"].items()
        }
        expected = {
            name: np.frombuffer(base64.b64decode(values["data"]), "<f4").reshape(values["shape"])
            for name, values in fields["expected"].items()
        }
        return cls(specs, expected)


def subsample_local_features(outputs: Arrays) -> Arrays:
    """Returns `outputs` with 512 evenly spaced local feature values per image, so that a file stays small."""
    if "local" not in outputs or outputs["local"][0].size <= _STORED_LOCAL_VALUES:
        return outputs
    local = outputs["local"].reshape(len(outputs["local"]), -1)
    return outputs | {"local": local[:, np.linspace(0, local.shape[1] - 1, _STORED_LOCAL_VALUES, dtype=int)]}


def make_inputs(specs: dict[str, InputSpec]) -> Arrays:
    """Returns the array of each specification, by name."""
    return {name: spec.make_array() for name, spec in specs.items()}


def make_synthetic_images(count: int, height: int, width: int) -> np.ndarray:
    """Returns `(count, height, width, 3)` uint8 synthetic images with the statistics of natural images.

    Each has 300 shaded rectangles of decreasing size (the dead leaves model), and some noise.
    """
    random = np.random.RandomState((count, height, width))
    images = np.empty((count, height, width, 3), np.int16)
    for image in images:
        image[:] = random.randint(256, size=3)
        for leaf in range(300):
            top, left = random.randint(height), random.randint(width)
            leaf_height, leaf_width = 1 + random.randint(1 + 8 * np.array([height, width]) // (8 + leaf))
            patch = image[top : top + leaf_height, left : left + leaf_width]
            gradient = random.randint(-60, 60) * np.arange(len(patch)) // len(patch)
            patch[:] = random.randint(20, 236) + random.randint(-30, 30, size=3) + gradient[:, None, None]
        image += random.randint(-6, 7, size=(height, width, 1))
    return images.clip(0, 255).astype(np.uint8)
