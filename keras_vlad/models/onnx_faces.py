"""GhostVLAD on a pretrained face embedder that runs in onnxruntime."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, override

import keras
import numpy as np
from keras import ops
from PIL import Image, ImageFilter

from keras_vlad.faces.onnx_embedder import EmbedderGraph
from keras_vlad.layers.pooling import Shape, Tensor
from keras_vlad.models.fingerprint import hash_weights
from keras_vlad.models.set_network import SetNetwork
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.runtime.probes import make_synthetic_images

# Cosine similarity above which two faces match, until an index is calibrated.
DEFAULT_MATCH_THRESHOLD = 0.44
# Before training, a face's ghost assignment is 50% at cosine 0.25 to the blur direction, and 95% at 0.5.
_GHOST_MIDPOINT, _GHOST_SLOPE = 0.25, 12


@keras.saving.register_keras_serializable("keras_vlad")
class OnnxEmbedder(keras.layers.Layer):
    """A frozen ONNX face embedder: `(faces, height, width, 3)` RGB in [0, 255] to `(faces, dim)` vectors.

    Args:
        scaling: Input scaling that the embedder expects: `"arcface"`, `"imagenet"` or `"raw"`.
        content: The serialized ONNX model. A `.keras` file stores it as an asset.
    """

    def __init__(self, scaling: str, content: bytes = b"", **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32", "trainable": False})
        self.scaling, self.content = scaling, content
        self.supports_jit, self.built = False, True

    @cached_property
    def embedder(self) -> EmbedderGraph:
        """The onnxruntime model."""
        return EmbedderGraph(self.content, self.scaling)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of `scaling` and `content`."""
        return hashlib.sha256(self.scaling.encode() + self.content).hexdigest()

    @override
    def call(self, faces: Tensor) -> Tensor:
        pixels = ops.cast(ops.clip(ops.round(faces), 0, 255), "uint8")
        if keras.backend.backend() != "tensorflow":
            return ops.convert_to_tensor(self.embedder(ops.convert_to_numpy(pixels)))
        import tensorflow as tf

        return ops.reshape(tf.numpy_function(self.embedder, [pixels], "float32"), (-1, self.embedder.dim))

    @override
    def compute_output_shape(self, faces_shape: Shape) -> Shape:
        return faces_shape[0], self.embedder.dim

    @override
    def save_assets(self, dir_path: str) -> None:
        Path(dir_path, "embedder.onnx").write_bytes(self.content)

    @override
    def load_assets(self, dir_path: str) -> None:
        self.content = Path(dir_path, "embedder.onnx").read_bytes()
        for cached_name in ("embedder", "digest"):
            self.__dict__.pop(cached_name, None)

    @override
    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "scaling": self.scaling}


class OnnxFaceNetwork(SetNetwork):
    """A `SetNetwork` whose backbone is an `OnnxEmbedder`.

    Low-quality faces tend to have embeddings of small norm, so each face is also weighted by its norm.
    """

    trunk: OnnxEmbedder
    batch_size = 8

    def initialize_head(self) -> None:
        """Initializes the head as a weighted mean in which ghost clusters absorb blurred faces.

        An embedder maps unrecognizable inputs to a similar direction, so synthetic images suffice to
        estimate it. The descriptor of a single face is then its normalized embedding.
        """
        images = map(Image.fromarray, make_synthetic_images(32, *self.trunk.embedder.image_size))
        blurred = np.array([image.filter(ImageFilter.GaussianBlur(image.height / 18)) for image in images])
        blur_direction = l2_normalize(l2_normalize(self.trunk.embedder(blurred)).mean(axis=0))
        pooling, (dense, _) = self.pooling, self.projection.layers
        is_ghost = np.arange(pooling.clusters + pooling.ghosts) >= pooling.clusters
        # Rounding keeps machine-dependent low-order digits out of the fingerprint.
        pooling.kernel.assign(np.outer(np.round(_GHOST_SLOPE * blur_direction, 1), is_ghost) + 0.0)
        pooling.bias.assign(np.where(is_ghost, -_GHOST_SLOPE * _GHOST_MIDPOINT, -np.log(pooling.clusters)))
        pooling.centres.assign(np.zeros(pooling.centres.shape))
        dense.set_weights([np.tile(np.eye(self.vector_dim), (pooling.clusters, 1))])
        self.vocabulary = "fitted"

    @override
    def forward_head(self, vectors: Tensor, weights: Tensor = None, training: bool = False) -> Tensor:
        # Batch normalization keeps its statistics, so that scores stay comparable with the embedder's.
        return super().forward_head(vectors, _weight_by_norm(vectors, weights), training=False)

    @override
    def compute_set_outputs(self, vectors: Tensor, weights: Tensor) -> dict[str, Tensor]:
        contribution = self.pooling.contributions(vectors, _weight_by_norm(vectors, weights))
        return {"descriptor": self.forward_head(vectors, weights), "contribution": contribution}

    @override
    def compute_weights_hash(self, weights: Sequence[keras.Variable]) -> str:
        return hash_weights(self.trunk.digest + super().compute_weights_hash(weights))

    def _run_backbone(self, images: np.ndarray) -> np.ndarray:
        return self.trunk.embedder(images)

    def _get_info_fields(self) -> dict[str, Any]:
        return {"takes": "images", "threshold": DEFAULT_MATCH_THRESHOLD}


def _weight_by_norm(vectors: Tensor, weights: Tensor | None) -> Tensor:
    norms = ops.sqrt(ops.sum(ops.square(ops.cast(vectors, "float32")), axis=-1))
    return norms if weights is None else norms * ops.cast(weights, "float32")
