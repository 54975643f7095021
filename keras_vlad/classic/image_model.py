"""Classic models that compute descriptors from images."""

import copy
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from keras_vlad.classic.aggregator import Aggregator, map_blocks
from keras_vlad.classic.feature_sequence import FeatureSequence
from keras_vlad.classic.features import FEATURES
from keras_vlad.classic.keypoints import extract_keypoints
from keras_vlad.classic.serialization import POOLINGS, get_fitted_arrays, read_archive, serialize_estimator
from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.core.log import log_info
from keras_vlad.core.output_guard import CLASSIC_MODEL, write_output
from keras_vlad.media.file_discovery import list_images
from keras_vlad.media.resize import ResizeRule
from keras_vlad.numerics.whitening import MAX_FIT_IMAGES
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.runtime.probes import Arrays
from keras_vlad.specs.classic_presets import PRESETS, ClassicPreset

CODEBOOK_DIRECTORY = Path(__file__).with_name("starters")
MAX_CODEBOOK_IMAGES = 500


class ImageModel(Embedder):
    """A local feature extractor and an estimator that pools its features. Create one with `build` or `load`.

    Args:
        name: The model's name.
        estimator: A `VLAD`, `BagOfWords` or `FisherVector`.
        features: A key of `FEATURES`.
        resize: The resize rule for images. Defaults to the rule of `features`.
        vocabulary: The origin of the codebook: `"none"`, `"starter"` (pretrained) or `"fitted"`.
    """

    batch_size = 64
    suffix = ".npz"

    def __init__(
        self,
        name: str,
        estimator: Aggregator,
        *,
        features: str,
        resize: ResizeRule | None = None,
        vocabulary: str = "none",
    ) -> None:
        if features not in FEATURES:
            raise make_unknown_name_error("features", features, FEATURES)
        self.name = name
        self.estimator = estimator
        self.features = features
        self.resize = resize or FEATURES[features].resize
        self.vocabulary = vocabulary

    @property
    def info(self) -> ModelInfo:
        """The model's metadata. The fingerprint covers its settings and its fitted arrays."""
        self._check_vocabulary()
        settings = json.dumps([self.features, asdict(self.resize), self.estimator.get_params()], default=int)
        digest = hashlib.sha256(settings.encode())
        for name, array in sorted(get_fitted_arrays(self.estimator).items()):
            if name != "kernel":  # The whitening kernel is large, and the bias depends on all of it.
                digest.update(np.ascontiguousarray(array).data)
        return ModelInfo(
            name=self.name,
            takes="image",
            dim=self.estimator.output_dim,
            fingerprint=digest.hexdigest()[:16],
            weights=f"none, {self.features} features",
            vocabulary=self.vocabulary,
            resize=self.resize,
            local="keypoints",
        )

    def adapt(self, photos: Any, *, seed: int = 0) -> Self:
        """Fits the codebook on a sample of `photos`: a directory, a list of images, or a `Places` dataset."""
        estimator = clone(self.estimator).set_params(dim=None, seed=seed)
        with self._sample_features(photos, MAX_CODEBOOK_IMAGES, seed, "Fitting the codebook") as features:
            estimator.fit(features)
        if self.estimator.dim:
            log_info("The whitening was dropped because the codebook changed. Call `whiten` again.")
        self.estimator, self.vocabulary = estimator, "fitted"
        return self

    def whiten(self, photos: Any, dim: int) -> Self:
        """Fits a PCA whitening to dimension `dim` on `photos`, and adds it to the model."""
        self._check_vocabulary()
        with self._sample_features(photos, MAX_FIT_IMAGES, self.estimator.seed, "Whitening") as features:
            self.estimator.whiten(features, dim)
        return self

    def run_photos(self, images: np.ndarray, output_names: Sequence[str]) -> Arrays:
        """Returns `"descriptor"`, and the keypoints as `"local"` if `output_names` includes it."""
        features = FeatureSequence(list(images), FEATURES[self.features].extract, self.resize)
        outputs = {"descriptor": self.estimator.transform(features)}

        def extract_block(block: np.ndarray) -> list[np.ndarray]:
            return [extract_keypoints(images[index], self.features) for index in block]

        if "local" in output_names:
            outputs["local"] = np.concatenate(list(map_blocks(extract_block, np.arange(len(images)))))
        return outputs

    def to_standalone(self, device: str = "cpu") -> ImageModel:
        """Returns a deep copy."""
        return copy.deepcopy(self)

    def save(self, path: StrPath) -> None:
        """Writes the model as one `.npz` file, which `load` reads."""
        with write_output(path, CLASSIC_MODEL) as temporary_path:
            temporary_path.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Returns the content of the `.npz` file."""
        self._check_vocabulary()
        metadata = {"name": self.name, "features": self.features, "vocabulary": self.vocabulary}
        return serialize_estimator(self.estimator, metadata | {"resize": asdict(self.resize)})

    @contextmanager
    def _sample_features(self, source: Any, limit: int, seed: int, label: str) -> Iterator[FeatureSequence]:
        """Yields the features of at most `limit` images. Unreadable images are logged and skipped."""
        is_directory = isinstance(source, str | os.PathLike)
        images = list_images(source) if is_directory else getattr(source, "photos", source)
        sample = [images[index] for index in np.random.default_rng(seed).permutation(len(images))[:limit]]
        features = FeatureSequence(sample, FEATURES[self.features].extract, self.resize, label)
        with closing(features):
            yield features
        for error in features.errors.values():
            log_info(f"Skipped: {error}")

    def _check_vocabulary(self) -> None:
        if self.vocabulary == "none":
            raise InputError(f"This {self.name} has no vocabulary yet: call `model.adapt(photos)` first.")


def build(
    name: str,
    *,
    features: str | None = None,
    clusters: int | None = None,
    image_size: tuple[int, int] | None = None,
) -> ImageModel:
    """Builds a preset with its pretrained codebook.

    Args:
        name: A key of `PRESETS`.
        features: Overrides the preset's features: `"dense"`, `"rootsift"`, `"sift"` or `"orb"`.
        clusters: Overrides the codebook size. If this or `features` changes the preset, call `adapt` first.
        image_size: The `(height, width)` to which every image is resized.
    """
    if name not in PRESETS:
        raise make_unknown_name_error("classic model", name, PRESETS)
    preset = PRESETS[name]
    features, clusters = features or preset.features, preset.clusters if clusters is None else clusters
    resize = ResizeRule("fixed", *image_size) if image_size else None
    if (features, clusters) != (preset.features, preset.clusters):
        estimator = create_estimator(preset).set_params(clusters=clusters)
        return ImageModel(name, estimator, features=features, resize=resize)
    estimator, _ = read_archive(CODEBOOK_DIRECTORY / f"{name}.npz")
    return ImageModel(name, estimator, features=features, resize=resize, vocabulary="starter")


def create_estimator(preset: ClassicPreset) -> Aggregator:
    """Returns the unfitted estimator of `preset`."""
    estimator = POOLINGS[preset.pooling](preset.clusters)
    return estimator.set_params(normalization=preset.normalization) if preset.normalization else estimator


def load(path: StrPath) -> ImageModel:
    """Loads a model from the `.npz` file that its `save` method wrote."""
    estimator, metadata = read_archive(path)
    return ImageModel(estimator=estimator, resize=ResizeRule(**metadata.pop("resize")), **metadata)
