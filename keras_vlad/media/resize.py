"""The rule that maps an image's size to the model's input size."""

import math
from dataclasses import dataclass
from typing import Literal

from keras_vlad.core.errors import InputError


@dataclass(frozen=True)
class ResizeRule:
    """How images are resized for a model. It is stored in the model, so training and inference agree.

    Args:
        mode: `"fixed"` resizes every image to `height` x `width`. `"area"` keeps the aspect ratio and
            scales to about that pixel count. `"limit"` keeps the aspect ratio and only downscales, until
            the long side is at most `max(height, width)`.
        height: In pixels.
        width: In pixels.
        multiple: `"area"` rounds both sides to a multiple of this, the backbone's stride.
    """

    mode: Literal["fixed", "area", "limit"]
    height: int
    width: int
    multiple: int = 1

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1:
            raise InputError(f"An image size must be positive. Received: {self.height}x{self.width}.")

    def compute_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the output (height, width) for an image of the given size."""
        if self.mode == "fixed":
            return self.height, self.width
        if self.mode == "limit":
            scale, step = min(1, max(self.height, self.width) / max(height, width)), 1
        else:
            scale, step = math.sqrt(self.height * self.width / (height * width)), self.multiple
        return max(1, round(height * scale / step)) * step, max(1, round(width * scale / step)) * step

    def __str__(self) -> str:
        size = f"{self.height}x{self.width}"
        limit = f"long side at most {max(self.height, self.width)}"
        return {"fixed": size, "area": f"about {size}, shape kept", "limit": limit}[self.mode]
