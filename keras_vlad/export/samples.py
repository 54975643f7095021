"""The inputs on which an export is validated: synthetic probes, and the user's images or arrays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from keras_vlad.core.errors import ImageError, InputError
from keras_vlad.core.log import log_info
from keras_vlad.export.signature import InputTensor, Signature
from keras_vlad.media.file_discovery import list_images
from keras_vlad.media.image_loading import load_image
from keras_vlad.media.resize import ResizeRule
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.parity import ParityCase
from keras_vlad.runtime.probes import Arrays, InputSpec, Probe, make_inputs

MAX_SAMPLES = 64  # More images or arrays are subsampled evenly.
PARITY_SAMPLES = 8  # The number of samples that are compared with Keras.


def make_probes(signature: Signature, info: ModelInfo, samples: Sequence[Arrays] = ()) -> tuple[Probe, ...]:
    """Returns two probes that differ in every dynamic axis. Only the shapes of `samples` are used."""
    rule = info.resize
    if rule and rule.mode == "fixed":  # The second is downsampled along one axis, and upsampled along one.
        sizes = [(rule.height, rule.width), (rule.height * 3 // 2 + 1, rule.width * 3 // 4 + 1)]
    else:  # The second has odd sides, which no stride or tile size divides.
        side = max(info.min_size, 128, 12 * rule.multiple if rule else 0)  # SALAD needs many patches.
        sizes = [(side, side + 32), (side + 43, side + 3)]
    probes = []
    for batch, members, (height, width), increment in zip((5, 1), (2, 5), sizes, (0, 16), strict=True):
        dims = {"batch": batch, "sets": batch, "members": members, "height": height, "width": width}
        specs = {x.name: _make_spec(x, info, dims, samples, increment) for x in signature.inputs}
        probes.append(Probe(specs, signature.run(make_inputs(specs))))
    return tuple(probes)


def make_nan_padding_cases(signature: Signature, probe: Probe) -> list[ParityCase]:
    """Returns cases with NaN under a zero weight, wherever an input masks another and Keras stays finite."""
    cases = []
    for (name, values), (mask_name, mask) in permutations(make_inputs(probe.input_specs).items(), 2):
        is_mask = 2 <= mask.ndim < values.ndim and mask.shape == values.shape[: mask.ndim]
        if is_mask and values.dtype.kind == "f":
            inputs = make_inputs(probe.input_specs)
            inputs[mask_name][:, -1], inputs[name][:, -1] = 0, np.nan
            outputs = signature.run(inputs)
            if all(np.isfinite(output).all() for output in outputs.values()):
                cases.append((inputs, outputs))
    return cases


def make_synthetic_samples(probe: Probe, count: int = 16) -> list[Arrays]:
    """Returns `count` batches of one, like the inputs of `probe`, for when the user supplies no samples."""
    specs = {name: replace(spec, shape=(count, *spec.shape[1:])) for name, spec in probe.input_specs.items()}
    batches = {name: spec.make_array() for name, spec in specs.items()}
    return [{name: batch[index : index + 1] for name, batch in batches.items()} for index in range(count)]


def load_samples(samples: Any, signature: Signature, info: ModelInfo) -> list[Arrays]:
    """Converts the `photos` argument of `to_onnx` to model inputs, in batches of one."""
    if samples is None:
        return []
    samples = getattr(samples, "photos", getattr(samples, "members", samples))  # `Places` or `Identities`.
    if info.takes == "image":
        return [{"image": image[None]} for image in _load_images(samples, info)]
    if info.takes == "images":
        return [_make_set_inputs("images", image[None]) for image in _load_images(samples, info)]
    if isinstance(samples, str | os.PathLike):
        raise InputError(f"`photos` must be arrays, since {info.name} takes no images. Received: {samples}.")
    if info.takes == "vectors":
        tensor = InputTensor("vectors", "float32", signature.inputs[0].shape[::2])
        return [_make_set_inputs("vectors", members) for members in _subsample(_to_batches(samples, tensor))]
    names = [tensor.name for tensor in signature.inputs]
    if isinstance(samples, Mapping):
        samples = [samples.get(name, ()) for name in names]
    elif len(names) == 1:
        samples = [samples]
    columns = [_to_batches(column, x) for column, x in zip(samples, signature.inputs, strict=False)]
    if len(samples) != len(names) or len(set(map(len, columns))) > 1:
        raise InputError(f"`photos` must have the same number of samples for each of the inputs {names}.")
    rows = _subsample([row for batches in zip(*columns, strict=True) for row in zip(*batches, strict=False)])
    return [{name: array[None] for name, array in zip(names, row, strict=True)} for row in rows]


def _make_spec(
    tensor: InputTensor, info: ModelInfo, dims: dict[str, int], samples: Sequence[Arrays], increment: int
) -> InputSpec:
    """Returns a probe input. A dynamic axis that is not in `dims` is `increment` longer than a sample's."""
    sample_shape = samples[0][tensor.name].shape if samples else [96] * len(tensor.shape)
    shape = tuple(
        dim if isinstance(dim, int) else dims.get(dim, sample_dim + increment)
        for dim, sample_dim in zip(tensor.shape, sample_shape, strict=True)
    )
    if info.takes == "arrays" or tensor.name == "vectors":
        return InputSpec("noise", shape, tensor.dtype)
    return InputSpec("weights" if tensor.name == "weights" else "pictures", shape, tensor.dtype)


def _load_images(source: Any, info: ModelInfo) -> list[np.ndarray]:
    is_directory = isinstance(source, str | os.PathLike)
    images, rule = [], info.resize or ResizeRule("limit", 640, 640)
    for image in _subsample(list_images(source) if is_directory else source):
        try:
            images.append(load_image(image, rule, min_size=info.min_size))
        except ImageError as error:
            if not is_directory:
                raise
            log_info(f"Skipped: {error}")
    if not images:
        raise InputError("`photos` contains no readable image.")
    return images


def _to_batches(samples: Any, tensor: InputTensor) -> list[np.ndarray]:
    """Converts a batch, or a list of samples or of batches, to a list of batches."""
    rank = len(tensor.shape)
    items = [samples] if getattr(samples, "ndim", None) == rank else samples
    batches = [np.array(item, tensor.dtype, ndmin=rank, copy=None) for item in items]
    for shape in (batch.shape for batch in batches):
        if len(shape) != rank or not tensor.spec.shape.is_compatible_with(shape):
            raise InputError(f"Samples of {tensor.name} must have shape {tensor.shape}. Received: {shape}.")
    return batches


def _make_set_inputs(name: str, members: np.ndarray) -> Arrays:
    return {name: members[None], "weights": np.ones((1, len(members)), np.float32)}


def _subsample(items: Sequence[Any]) -> list[Any]:
    count = min(len(items), MAX_SAMPLES)
    return [items[index * len(items) // count] for index in range(count)]
