"""A lazy sequence of the local features of images, as input for an estimator."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from keras_vlad.core.errors import ImageError
from keras_vlad.core.progress import create_progress_bar
from keras_vlad.media.image_loading import ImageInput, load_image
from keras_vlad.media.resize import ResizeRule


class FeatureSequence(Sequence[np.ndarray]):
    """Extracts an image's features on every access, so memory does not grow with the number of images.

    With a `progress_label`, it shows a progress bar until `close` is called.

    Attributes:
        errors: The error of each unreadable image, by index. Such an image reads as `None`.
    """

    def __init__(
        self,
        images: Sequence[ImageInput],
        extract: Callable[[np.ndarray], np.ndarray],
        resize: ResizeRule,
        progress_label: str = "",
    ) -> None:
        self.errors: dict[int, ImageError] = {}
        self._images, self._extract, self._resize = images, extract, resize
        self._progress = create_progress_bar(progress_label, len(images) if progress_label else 1)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: Any) -> Any:
        if self._progress.n >= len(self):  # The estimator has started another pass.
            self._progress.reset()
        self._progress.update()
        try:
            image = load_image(self._images[index], self._resize)
        except ImageError as error:
            self.errors[int(index)] = error
            return None
        return self._extract(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))

    def close(self) -> None:
        """Closes the progress bar."""
        self._progress.close()
