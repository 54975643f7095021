"""`Embedder`: the base class of every model, whether it runs in Keras, onnxruntime or OpenCV."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, BinaryIO, cast

import numpy as np

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.log import log_warning
from keras_vlad.media.batches import ErrorHandler, load_batches
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.media.video import Frame
from keras_vlad.numerics.member_weights import compute_member_weights
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.local_features import prepare_for_matching
from keras_vlad.runtime.probes import Arrays

SetMembers = Sequence[ImageInput] | np.ndarray
"""The images of one set or, for a model that pools vectors, a `(members, dim)` array."""

TrackIds = Sequence[object]
"""A track id per set member. Members with the same id are frames of one video, and weigh as one image."""

EmbeddingInput = ImageInput | list[ImageInput]
"""The input for one descriptor: an image, or a list of images that is pooled as a set."""


@dataclass(frozen=True)
class EmbeddingOutput:
    """A model's outputs for one image or set.

    Args:
        outputs: The requested outputs by name. It is empty if nothing could be loaded.
        errors: The error of the image, or of each set member, that could not be loaded.
    """

    outputs: Arrays = field(default_factory=dict)
    errors: tuple[ImageError, ...] = ()


class Embedder:
    """Computes descriptors of images and of sets, and handles loading, batching and unreadable images.

    A subclass implements `info` and `run_photos`; `run_set` if it pools sets; and either `to_bytes` or
    `to_standalone`.

    Attributes:
        batch_size: The largest number of images in one call of `run_photos`.
        bgr: Whether arrays are in OpenCV's channel order. Files are unaffected.
        suffix: The file extension for the content of `to_bytes`.
    """

    batch_size = 8
    bgr = False
    suffix = ""

    @property
    def info(self) -> ModelInfo:
        """The model's name, resize rule, descriptor dimension and fingerprint."""
        raise NotImplementedError

    def run_photos(self, images: np.ndarray, output_names: Sequence[str], /) -> Arrays:
        """Returns the named outputs for resized uint8 RGB `(batch, height, width, 3)`.

        Every model has `"descriptor"`. A set model also has `"vector"`: an image's embedding before pooling.
        """
        raise NotImplementedError

    def run_set(self, vectors: np.ndarray, weights: np.ndarray) -> Arrays:
        """Returns `"descriptor"` and `"contribution"` for weighted `(sets, members, dim)` vectors."""
        raise NotImplementedError

    def to_standalone(self, device: str = "cpu") -> Embedder:
        """Returns a snapshot of the model that runs without Keras, and that later changes do not affect."""
        return self

    def select_fastest(self, image_count: int, /, device: str = "cpu") -> Embedder:
        """Returns the form of this model that embeds `image_count` images fastest, export time included."""
        return self

    def to_search_precision(self) -> Embedder:
        """Returns this model as an index runs it: in a lower precision, if that keeps the results."""
        return self

    def to_bytes(self) -> bytes:
        """Returns the file content of a standalone model, which `open_model` reads."""
        raise NotImplementedError

    def write_to(self, file: BinaryIO) -> None:
        """Writes the content of `to_bytes` to `file`."""
        file.write(self.to_bytes())

    def embed(self, photos: Sequence[ImageInput], *, on_error: ErrorHandler | None = None) -> np.ndarray:
        """Returns float32 `(images, dim)` unit descriptors. A set model treats each image as a set of one.

        Args:
            photos: Image files, or arrays with values in 0-255. Their sizes may differ.
            on_error: Called with the index and the error of each unreadable image, whose row is then NaN.
                Without it, such an image raises `ImageError`.
        """
        images = to_image_list(photos)
        return self._stack_descriptors(self._run_batches(images, ["descriptor"]), len(images), on_error)

    def embed_sets(
        self,
        sets: Sequence[SetMembers],
        *,
        tracks: Sequence[TrackIds] | None = None,
        on_error: ErrorHandler | None = None,
    ) -> np.ndarray:
        """Returns float32 `(sets, dim)` unit descriptors. A set needs memory for one vector per member.

        Args:
            sets: Each is a list of images, or a `(members, dim)` array for a model that pools vectors.
            tracks: For each set, a track id per member. The frames of one track weigh as one image.
            on_error: As for `embed`. A set is pooled without its unreadable members.
        """
        return self._stack_descriptors(self._pool_sets(sets, tracks), len(sets), on_error)

    def contributions(self, members: SetMembers, *, tracks: TrackIds | None = None) -> np.ndarray:
        """Returns each member's contribution to the descriptor of one set: `(members,)`."""
        (result,) = self._pool_sets([members], [tracks])
        if result.errors:
            raise result.errors[0]
        return result.outputs["contribution"]

    def stream_outputs(
        self,
        inputs: Sequence[EmbeddingInput],
        output_names: Sequence[str] = ("descriptor",),
        *,
        matching: bool = True,
    ) -> Generator[EmbeddingOutput]:
        """Yields the outputs for each image or set, in order, in constant memory.

        Args:
            inputs: Images, and for a set model also lists of images.
            output_names: The outputs for images. A set gives `"descriptor"` and `"contribution"`.
            matching: Whether to convert the outputs for an index. A blank image then gets a zero descriptor.
        """
        images = [each for each in inputs if not isinstance(each, list)]
        if len(images) == len(inputs):
            return self._run_batches(images, output_names, matching=matching)
        return self._pool_sets([each if isinstance(each, list) else [each] for each in inputs], None)

    def _stack_descriptors(
        self, results: Generator[EmbeddingOutput], count: int, on_error: ErrorHandler | None
    ) -> np.ndarray:
        descriptors = np.full((count, self.info.dim), np.nan, np.float32)
        with closing(results):
            for index, result in enumerate(results):
                for error in result.errors:
                    if on_error is None:
                        raise error
                    on_error(index, error)
                if result.outputs:
                    descriptors[index] = result.outputs["descriptor"]
        return descriptors

    def _run_batches(
        self, images: Sequence[ImageInput], output_names: Sequence[str], *, matching: bool = False
    ) -> Generator[EmbeddingOutput]:
        info = self.info
        info.require_image_input()
        finished: dict[
            int, EmbeddingOutput
        ] = {}  # Batches group images by shape, so results arrive out of order.
        batches = load_batches(
            [swap_red_and_blue(image) for image in images] if self.bgr else images,
            info.resize,
            batch_size=self.batch_size,
            min_size=info.min_size,
            on_error=lambda index, error: finished.update({index: EmbeddingOutput(errors=(error,))}),
        )
        next_index, reported_videos = 0, set[StrPath]()
        with closing(batches):
            for indices, pixels in batches:
                batch_outputs = self.run_photos(pixels, output_names)
                for row, index in enumerate(indices.tolist()):
                    outputs = {name: values[row] for name, values in batch_outputs.items()}
                    outputs = prepare_for_matching(pixels[row], outputs, info) if matching else outputs
                    finished[index] = EmbeddingOutput(outputs)
                    if "descriptor" in outputs and not outputs["descriptor"].any():
                        _warn_blank_image(images[index], index, reported_videos)
                while next_index in finished:
                    yield finished.pop(next_index)
                    next_index += 1
        yield from (finished[index] for index in range(next_index, len(images)))

    def _pool_sets(
        self, sets: Sequence[SetMembers], tracks: Sequence[TrackIds | None] | None
    ) -> Generator[EmbeddingOutput]:
        info = self.info
        _validate_sets(info, sets, tracks)
        tracked_sets = zip(sets, tracks or [None] * len(sets), strict=True)
        if info.takes == "vectors":
            yield from (self._pool_vectors(_to_vectors(each, info.dim), ids) for each, ids in tracked_sets)
            return
        with closing(
            self._run_batches([image for members in sets for image in members], ["vector"])
        ) as results:
            for members, ids in tracked_sets:
                vectors, errors = np.empty((len(members), info.dim), np.float32), {}
                for row, result in enumerate(islice(results, len(members))):
                    if result.errors:
                        errors[row] = result.errors[0]
                    else:
                        vectors[row] = result.outputs["vector"]
                if errors:
                    vectors = np.delete(vectors, list(errors), axis=0)
                    ids = None if ids is None else [id for row, id in enumerate(ids) if row not in errors]
                pooled = self._pool_vectors(vectors, ids).outputs if len(vectors) else {}
                yield EmbeddingOutput(pooled, tuple(errors.values()))

    def _pool_vectors(self, vectors: np.ndarray, tracks: TrackIds | None) -> EmbeddingOutput:
        outputs = self.run_set(vectors[None], compute_member_weights(len(vectors), tracks)[None])
        return EmbeddingOutput({name: values[0] for name, values in outputs.items()})


def to_image_list(images: Iterable[Any]) -> Sequence[ImageInput]:
    """Returns `images` as a sequence. A single image raises `InputError`, since it is iterable too."""
    if _is_single_image(images) or hasattr(images, "seek"):
        raise InputError("Expected a list of images, and received a single image. Pass [image].")
    return cast("Sequence[ImageInput]", images) if hasattr(images, "__len__") else list(images)


def _is_single_image(value: object) -> bool:
    is_image_array = isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[-1] in (1, 3, 4)
    return is_image_array or isinstance(value, str | bytes | os.PathLike)


def _validate_sets(
    info: ModelInfo, sets: Sequence[SetMembers], tracks: Sequence[TrackIds | None] | None
) -> None:
    if info.takes not in ("images", "vectors"):
        raise InputError(f"{info.name} does not pool sets. Pass single images, or call `embed`.")
    if tracks is not None and len(tracks) != len(sets):
        raise InputError(f"`tracks` needs a list for each of {len(sets)} sets. Received: {len(tracks)}.")
    for index, members in enumerate(sets):
        if _is_single_image(members) or not len(members):
            raise InputError(f"Set {index} must be a list of one or more images or vectors.")
        if tracks and (ids := tracks[index]) is not None and len(ids) != len(members):
            raise InputError(
                f"`tracks` needs an id for each of {len(members)} members. Received: {len(ids)}."
            )


def _to_vectors(members: SetMembers, dim: int) -> np.ndarray:
    vectors = np.asarray(members)
    if vectors.dtype.kind not in "fiu" or vectors.shape[1:] != (dim,):
        raise InputError(
            f"This model pools vectors: each set is a (members, {dim}) array. "
            f"Received: {vectors.dtype} of shape {vectors.shape}."
        )
    if not np.isfinite(vectors).all():
        raise InputError("A set holds NaN or infinite values. Remove those members.")
    return vectors.astype(np.float32)


def swap_red_and_blue(image: ImageInput) -> ImageInput:
    """Converts a BGR or BGRA array to RGB or RGBA. Any other image is returned unchanged."""
    if not isinstance(image, np.ndarray) or image.shape[2:] not in ((3,), (4,)):
        return image
    return image[..., ::-1] if image.shape[2] == 3 else image[..., [2, 1, 0, 3]]


def _warn_blank_image(image: ImageInput, index: int, reported_videos: set[StrPath]) -> None:
    """Logs a blank image. Only a video's first blank frame is logged, and the video is then recorded."""
    if not isinstance(image, Frame):
        name = image if isinstance(image, str | os.PathLike) else f"The image at index {index}"
        log_warning(f"{name} is blank, so it matches nothing.")
    elif image.path not in reported_videos:
        reported_videos.add(image.path)
        log_warning(f"{image} is blank. Blank frames match nothing.")
