"""The network that computes one descriptor per image: backbone, pooling and optional whitening."""

from collections.abc import Sequence
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_vlad.core.errors import InputError, make_unknown_name_error
from keras_vlad.layers import Resize, Whitening
from keras_vlad.layers.pooling import Pooling, Tensor
from keras_vlad.media.resize import ResizeRule
from keras_vlad.models.keras_compat import get_stored_dataset
from keras_vlad.models.network import PoolingNetwork
from keras_vlad.models.torch_compat import wrap_for_torch
from keras_vlad.runtime.probes import Arrays
from keras_vlad.specs.backbones import BACKBONES


class PlaceNetwork(PoolingNetwork):
    """Maps `(batch, height, width, 3)` RGB in [0, 255] to `(batch, dim)` L2-normalized descriptors."""

    resize_rule: ResizeRule
    _missing_vocabulary_message = (
        "has no vocabulary yet: its centers are random. Call model.adapt(images) or model.fit(data) first. "
        "On the command line, `keras-vlad train` with `--epochs 0` only adapts."
    )

    def __init__(
        self,
        preset: str,
        trunk: keras.Model,
        pooling: Pooling,
        *,
        whitened_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(preset, trunk, pooling, **kwargs)
        rule, features_shape = self.resize_rule, trunk.outputs[0].shape
        self.resizing = Resize(rule.height, rule.width) if rule.mode == "fixed" else None
        if not pooling.built:
            pooling.build(features_shape)
        # A built model rejects new layers, but a nested Sequential does not, so `ending` holds the whitening.
        pooled = keras.Input(pooling.compute_output_shape(features_shape)[1:])
        self.ending = keras.Sequential([pooled, keras.layers.Identity(dtype="float32")], name="ending")
        if whitened_dim:
            self.set_whitening(Whitening(whitened_dim))
        self.built = True
        size = (rule.height, rule.width) if self.resizing else (None, None)
        image = keras.Input((*size, 3), name="image")
        self._input_and_pooled = image, pooling(wrap_for_torch(trunk)(image, training=False))

    @property
    def whitening(self) -> Whitening | None:
        """The whitening layer, if one has been fitted."""
        return next((layer for layer in self.ending.layers if isinstance(layer, Whitening)), None)

    @property
    def pooled_dim(self) -> int:
        """Descriptor dimension before whitening."""
        return self.ending.inputs[0].shape[-1]

    @property
    @override
    def dim(self) -> int:
        return self.whitening.dim if self.whitening else self.pooled_dim

    @override
    def call(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        """Returns the backbone output: a `(batch, rows, columns, channels)` feature map, or tokens."""
        self.require_vocabulary()
        images = self.resizing(images) if self.resizing else ops.cast(images, "float32")
        if any(isinstance(side, int) and side < self.min_size for side in images.shape[1:3]):
            raise InputError(
                f"{self.name} expects (batch, height, width, 3) with sides of at least {self.min_size} "
                f"pixels. Received: images.shape={tuple(images.shape)}."
            )
        # Batch normalization keeps its pretrained statistics, since mined tuples are a biased sample.
        return self.trunk(images, training=False)

    def forward_head(self, features: Tensor) -> Tensor:
        """Pools and whitens backbone `features` into `(batch, dim)` descriptors."""
        pooled = self.pooling(features)
        return self.whitening(pooled) if self.whitening else pooled

    def compute_named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        """Returns each image's `"descriptor"` and `"local"` features, from one backbone pass."""
        features = self.forward_features(images)
        return {"descriptor": self.forward_head(features), "local": self.pooling.select_patches(features)}

    @override
    def run_photos(self, images: np.ndarray, output_names: Sequence[str], /) -> Arrays:
        if "local" not in output_names:
            return {"descriptor": self.predict_on_batch(images)}
        outputs = self.compute_named_outputs(ops.convert_to_tensor(images))
        return {name: ops.convert_to_numpy(outputs[name]) for name in output_names}

    def train_from(self, lowest: str) -> None:
        """Freezes the backbone below `lowest`: a stage such as `"conv5"`, a layer name, or `"pooling"`."""
        spec, layers = BACKBONES.get(self.preset.backbone or ""), _get_leaf_layers(self.trunk)
        names = [layer.name for layer in layers]
        stages = {stage: name for stage, name in spec.stages.items() if name in names} if spec else {}
        if lowest != "pooling" and stages.get(lowest, lowest) not in names:
            raise make_unknown_name_error("stage or layer", lowest, [*(stages or names), "pooling"])
        first_trainable = len(names) if lowest == "pooling" else names.index(stages.get(lowest, lowest))
        self.trunk.trainable = True
        for index, layer in enumerate(layers):
            layer.trainable = index >= first_trainable
        self._invalidate_traces()

    def set_whitening(self, layer: Whitening | None) -> Any:
        """Replaces the whitening with `layer`, or removes it for `None`. Returns `layer`."""
        if self.whitening:
            self.ending.pop()
        if layer:
            with self.distribution_scope():
                self.ending.add(layer)
        self._invalidate_traces()
        return layer

    @override
    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"whitened_dim": self.whitening and self.whitening.dim}

    def _get_info_fields(self) -> dict[str, Any]:
        # `descriptor_weight` weights global similarity against local matches in re-ranking, and grows with
        # the model's accuracy. For published SALAD models, local matches should only break near ties.
        is_large_salad = self.preset.pooling == "salad" and self.preset.backbone == "dinov2_base"
        is_published = is_large_salad and self.vocabulary == "fitted"
        weight = 25.0 if is_published else 5.0 if self.trained else 2.0
        return {"takes": "image", "local": "patches", "descriptor_weight": weight}

    def _trace_symbolic_tensors(self) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        image, pooled = self._input_and_pooled
        return image, self.whitening(pooled) if self.whitening else pooled

    def _get_head_sizes(self) -> dict[str, int]:
        return {"pooled": self.pooled_dim, "whitened": self.whitening.dim if self.whitening else 0}

    def _read_legacy_head_sizes(self, store: Any) -> dict[str, int]:
        kernel = get_stored_dataset(store, "ending/layers/whitening/vars/0")
        pooled_dim, whitened_dim = (self.pooled_dim, 0) if kernel is None else kernel.shape
        return {"pooled": pooled_dim, "whitened": whitened_dim}

    def _resize_head(self, sizes: dict[str, int]) -> None:
        if sizes["pooled"] != self.pooled_dim:
            raise InputError(
                f"The saved head has output dimension {sizes['pooled']}, but this model's has "
                f"{self.pooled_dim}. Build the model with the same backbone and clusters."
            )
        if sizes != self._get_head_sizes():
            self.set_whitening(Whitening(sizes["whitened"]) if sizes["whitened"] else None)


def _get_leaf_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers of a model in order, with nested models expanded."""
    if not (isinstance(layer, keras.Model) and layer.layers):
        return [layer]
    return [leaf for sublayer in layer.layers for leaf in _get_leaf_layers(sublayer)]
