"""The network that computes one descriptor per set of face images or of precomputed vectors."""

from collections.abc import Sequence
from typing import Any, override

import keras
import numpy as np
from keras import layers, ops

from keras_vlad.core.errors import InputError
from keras_vlad.layers import GhostVLAD
from keras_vlad.layers.pooling import Pooling, Tensor, l2_normalize
from keras_vlad.models.network import PoolingNetwork
from keras_vlad.runtime.probes import Arrays


class SetNetwork(PoolingNetwork):
    """Computes `(sets, dim)` descriptors: pooling, a dense layer, batch norm and L2 normalization."""

    batch_size = 32
    _missing_vocabulary_message = (
        "has never been trained on faces, and has no vocabulary. Call "
        "model.fit(keras_vlad.data.identities(...)) first, or run `keras-vlad train`."
    )

    def __init__(
        self,
        preset: str,
        trunk: keras.Model | None,
        pooling: Pooling,
        *,
        vector_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(preset, trunk, pooling, **kwargs)
        # Without a backbone, `vector_dim` comes from the data. A Sequential accepts layers that late.
        self.projection = keras.Sequential(name="projection")
        self.vector_dim = 0
        if self.trunk or vector_dim:
            self.build_head(vector_dim or self.trunk.outputs[0].shape[-1])

    @property
    @override
    def dim(self) -> int:
        return self.vector_dim

    def build_head(self, vector_dim: int) -> None:
        """Builds the pooling and projection. Input vectors and descriptors have dimension `vector_dim`."""
        if self.vector_dim not in (0, vector_dim):
            raise InputError(f"{self.name} expects dimension {self.vector_dim}. Received: {vector_dim}.")
        if self.vector_dim:
            return
        self.vector_dim = vector_dim
        with self.distribution_scope():
            if not self.pooling.built:
                self.pooling.build((None, None, vector_dim))
            if isinstance(self.pooling, GhostVLAD):
                self.projection.add(keras.Input((self.pooling.clusters * vector_dim,)))
                self.projection.add(layers.Dense(vector_dim, use_bias=False, dtype="float32"))
                self.projection.add(layers.BatchNormalization(momentum=0.9, epsilon=1e-6, dtype="float32"))
        for layer in self.projection.layers:
            layer.trainable = self.trainable
        self.projection.built = self.built = True

    @override
    def call(self, inputs: Any, training: bool = False) -> Tensor:
        self.require_vocabulary()
        if isinstance(inputs, dict):
            inputs = inputs["images" if self.trunk else "vectors"], inputs.get("weights")
        members, weights = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        vectors = self.embed_members(members, training=training) if self.trunk else members
        return self.forward_head(vectors, weights, training=training)

    def embed_members(self, images: Tensor, training: bool = False) -> Tensor:
        """Maps `(sets, members, height, width, 3)` images to `(sets, members, vector_dim)` vectors."""
        set_count, member_count, height, width, _ = ops.shape(images)
        faces = ops.reshape(ops.cast(images, "float32"), (-1, height, width, 3))
        return ops.reshape(self.trunk(faces, training=training), (set_count, member_count, self.vector_dim))

    def forward_head(self, vectors: Tensor, weights: Tensor = None, training: bool = False) -> Tensor:
        """Maps `(sets, members, vector_dim)` vectors to `(sets, dim)` descriptors."""
        x = self.pooling(vectors, weights=weights)
        for layer in self.projection.layers:
            x = layer(x, training=training)
        return l2_normalize(x)

    def compute_set_outputs(self, vectors: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Returns the exported outputs: each set's `"descriptor"` and each member's `"contribution"`."""
        if isinstance(self.pooling, GhostVLAD):
            contribution = self.pooling.contributions(vectors, weights)
        else:
            contribution = ops.cast(weights, "float32")
        return {"descriptor": self.forward_head(vectors, weights), "contribution": contribution}

    @override
    def run_photos(self, images: np.ndarray, output_names: Sequence[str], /) -> Arrays:
        vectors = self._run_backbone(images)
        if "vector" in output_names:
            return {"vector": vectors}
        return {"descriptor": ops.convert_to_numpy(self.forward_head(vectors[:, None]))}

    @override
    def run_set(self, vectors: np.ndarray, weights: np.ndarray) -> Arrays:
        outputs = self.compute_set_outputs(vectors, weights)
        return {name: ops.convert_to_numpy(values) for name, values in outputs.items()}

    @override
    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        self.built = True  # Without a backbone, `vector_dim` comes from the file.
        try:
            super().load_weights(filepath, skip_mismatch, **kwargs)
        finally:
            self.built = bool(self.vector_dim)

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"vector_dim": self.vector_dim}

    def _run_backbone(self, images: np.ndarray) -> np.ndarray:
        return self.trunk.predict_on_batch(images)

    def _trace_symbolic_tensors(self) -> tuple[dict[str, keras.KerasTensor], keras.KerasTensor]:
        if not self.vector_dim:
            raise AttributeError(f"{self.name} has no input until `fit` determines the vector dimension.")
        rule = self.resize_rule
        name = "images" if rule else "vectors"
        shape = (None, rule.height, rule.width, 3) if rule else (None, self.vector_dim)
        members, weights = keras.Input(shape, name=name), keras.Input((None,), name="weights", optional=True)
        inputs = {name: members, "weights": weights}
        return inputs, self(inputs)

    def _get_head_sizes(self) -> dict[str, int]:
        clusters = self.pooling.clusters if isinstance(self.pooling, GhostVLAD) else 0
        return {"vector": self.vector_dim, "clusters": clusters}

    def _resize_head(self, sizes: dict[str, int]) -> None:
        if (clusters := sizes["clusters"]) != self._get_head_sizes()["clusters"]:
            raise InputError(f"The saved head has {clusters} clusters. Build the model with as many.")
        if sizes["vector"]:
            self.build_head(sizes["vector"])

    def _get_info_fields(self) -> dict[str, Any]:
        if not self.trunk:  # Exported files and indexes store these texts.
            caution = "Its descriptors cannot be compared with the embedder's own vectors."
        else:
            caution = "" if self.trained else "It has never been trained on faces, and cannot recognise them."
        return {"takes": "images" if self.trunk else "vectors", "caution": caution}
