"""Base class of the place and set networks: components, metadata, fingerprint and serialization."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any, Self, override

import keras
import numpy as np

from keras_vlad.core.errors import InputError
from keras_vlad.layers.pooling import Clustering, Pooling, Shape
from keras_vlad.media.resize import ResizeRule
from keras_vlad.models.fingerprint import hash_graph, hash_weights
from keras_vlad.models.keras_compat import allow_dotted_names, flatten_layers, reset_compiled_functions
from keras_vlad.runtime.embedder import Embedder
from keras_vlad.runtime.info import ModelInfo
from keras_vlad.specs import presets

FORMAT_VERSION = 2
VOCABULARY_STATES = ("", "none", "starter", "fitted")
_UNHASHED_KEYS = ("name", "trainable", "dtype")
_RESIZE_RULE_FORMAT = "ResizeRule(mode={mode!r}, height={height}, width={width}, multiple={multiple})"


class PoolingNetwork(keras.Model, Embedder):
    """A backbone and a pooling head, with the symbolic `input` and `output` of a functional model.

    Attributes:
        preset: The zoo entry, with its training recipes.
        trunk: The backbone, or `None` if the inputs are precomputed vectors.
        pooling: The head, which aggregates the backbone's features into one descriptor.
        resize_rule: How input images are resized.
        min_size: Minimum image side that the backbone accepts, in pixels.
        origin: Human-readable source of the initial weights.
        trained: Whether `fit` has changed the weights.
        starting_logs: Validation metrics before the last recipe ran.
        kept_logs: Logs of the best epoch of the last recipe, whose weights were restored.
    """

    _missing_vocabulary_message: str
    _symbolic_tensors: tuple[Any, keras.KerasTensor] | None = None

    def __init__(
        self,
        preset: str,
        trunk: keras.Model | None,
        pooling: Pooling,
        *,
        resize_rule: ResizeRule | None,
        min_size: int,
        origin: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": preset} | kwargs | {"autocast": False})
        self.preset = presets.get_preset(preset)
        # Saved files locate weights by the names of the attributes that hold layers.
        self.trunk: keras.Model = trunk
        self.pooling = pooling
        self.resize_rule, self.min_size, self.origin = resize_rule, min_size, origin
        self.vocabulary = "none" if isinstance(pooling, Clustering) else ""
        self.trained = False
        self.starting_logs: dict[str, float] = {}
        self.kept_logs: dict[str, float] = {}
        # The preset name implies this graph, so the fingerprint omits it.
        self._implied_graph_hash = self.compute_graph_hash() if self.preset.backbone else ""

    @property
    def vocabulary(self) -> str:
        """`"none"`, `"starter"` (pretrained codebook) or `"fitted"`. Empty if the head has no vocabulary."""
        # An enclosing model may have trained the head.
        has_changed = self._starter_hash and self._starter_hash != hash_weights("", self.pooling.weights)
        return "fitted" if has_changed else self._vocabulary

    @vocabulary.setter
    def vocabulary(self, state: str) -> None:
        self._vocabulary = state
        self._starter_hash = hash_weights("", self.pooling.weights) if state == "starter" else ""

    @property
    def needs_adaptation(self) -> bool:
        """Whether the head has a vocabulary that has not been fitted to the user's data."""
        return self.vocabulary in ("none", "starter")

    @property
    def dim(self) -> int:
        """Descriptor dimension."""
        raise NotImplementedError

    @property
    def info(self) -> ModelInfo:
        """Metadata stored in exported files and indexes."""
        self.require_vocabulary()
        fingerprint, graph_hash = self.compute_weights_hash(self.weights), self.compute_graph_hash()
        if graph_hash != self._implied_graph_hash:
            fingerprint = hash_weights(fingerprint + graph_hash)
        return ModelInfo(
            name=self.name,
            dim=self.dim,
            fingerprint=fingerprint,
            weights=self.origin + (", then trained" if self.trained else ""),
            vocabulary=self.vocabulary,
            resize=self.resize_rule,
            min_size=self.min_size,
            **self._get_info_fields(),
        )

    @property
    @override
    def input(self) -> Any:
        return self._get_symbolic_tensors()[0]

    @property
    @override
    def output(self) -> keras.KerasTensor:
        return self._get_symbolic_tensors()[1]

    @property
    @override
    def inputs(self) -> list[keras.KerasTensor]:
        return keras.tree.flatten(self.input)

    @property
    @override
    def outputs(self) -> list[keras.KerasTensor]:
        return [self.output]

    @property
    @override
    def input_shape(self) -> Shape | list[Shape]:
        shapes = [tensor.shape for tensor in self.inputs]
        return shapes if len(shapes) > 1 else shapes[0]

    @property
    @override
    def output_shape(self) -> Shape:
        return self.output.shape

    def distribution_scope(self) -> AbstractContextManager:
        """Returns the scope in which new variables are mirrored on all of this model's replicas."""
        strategy = self.distribute_strategy if keras.backend.backend() == "tensorflow" else None
        return strategy.scope() if strategy and strategy.num_replicas_in_sync > 1 else nullcontext()

    def compute_weights_hash(self, weights: Sequence[keras.Variable]) -> str:
        """Returns a hash of `weights`, the preset name, the resize rule and the head's config."""
        # Indexes and checkpoints store this hash, so the hashed text must not change.
        rule = self.resize_rule and _RESIZE_RULE_FORMAT.format_map(asdict(self.resize_rule))
        config = sorted(item for item in self.pooling.get_config().items() if item[0] not in _UNHASHED_KEYS)
        return hash_weights(f"({self.preset.name!r}, {rule}, {config})", weights)

    def compute_graph_hash(self) -> str:
        """Returns a hash of the classes, configs and connections of the backbone and head layers."""
        return hash_graph(self.trunk, self.pooling)

    def require_vocabulary(self) -> None:
        """Raises `InputError` if the head still has its randomly initialized centers."""
        if self._vocabulary == "none" and not self.pooling.observer:
            raise InputError(f"{self.name} {self._missing_vocabulary_message}")

    @override
    def compute_output_shape(self, input_shape: Any) -> Shape:
        return keras.tree.flatten(input_shape)[0], self.dim

    @override
    def compute_output_spec(self, inputs: Any, **kwargs: Any) -> keras.KerasTensor:
        batch_size = next(tensor for tensor in keras.tree.flatten(inputs) if tensor is not None).shape[0]
        return keras.KerasTensor((batch_size, self.dim), "float32")

    @override
    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        with self._detect_new_vocabulary():
            super().set_weights(weights)

    @override
    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        with self._detect_new_vocabulary():
            super().set_state_tree(state_tree)

    # Training state is stored with the weights, so that `load_weights` restores it too.
    @override
    def save_own_variables(self, store: Any) -> None:
        store["state"] = np.array([VOCABULARY_STATES.index(self.vocabulary), self.trained])
        hashes = {"implied_graph": self._implied_graph_hash, "starter": self._starter_hash}
        metadata = hashes | {"head": self._get_head_sizes()}
        store["notes"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)

    @override
    def load_own_variables(self, store: Any) -> None:
        metadata = json.loads(bytes(store["notes"])) if "notes" in store else {}
        self._resize_head(metadata.get("head") or self._read_legacy_head_sizes(store))
        vocabulary_index, trained = np.array(store["state"])
        self._vocabulary, self.trained = VOCABULARY_STATES[vocabulary_index], bool(trained)
        self._starter_hash = metadata.get("starter", "")
        self._implied_graph_hash = metadata.get("implied_graph", self._implied_graph_hash)

    @override
    def get_build_config(self) -> None:
        return None  # The constructor builds every layer.

    @override
    def get_config(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "preset": self.preset.name,
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            "trunk": keras.saving.serialize_keras_object(self.trunk),
            "pooling": keras.saving.serialize_keras_object(self.pooling),
            "resize_rule": self.resize_rule and asdict(self.resize_rule),
            "min_size": self.min_size,
            "origin": self.origin,
        }

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        if (version := config.pop("version")) > FORMAT_VERSION:
            raise InputError(
                f"This model was saved by a newer keras-vlad (format {version}). Upgrade to load it."
            )
        config["resize_rule"] = config["resize_rule"] and ResizeRule(**config["resize_rule"])
        with allow_dotted_names():
            for name in ("trunk", "pooling"):
                config[name] = keras.saving.deserialize_keras_object(config[name])
            model = cls(**config)
        if version == 1:  # Version 1 fingerprints omit the graph, and existing indexes store them.
            model._implied_graph_hash = model.compute_graph_hash()
        for layer in flatten_layers(model):  # Keras restores the sublayers of a frozen layer as trainable.
            if not layer.trainable and not isinstance(layer, keras.Model):
                for sublayer in flatten_layers(layer):
                    sublayer.trainable = False
        return model

    @contextmanager
    def _detect_new_vocabulary(self) -> Iterator[None]:
        """Marks the vocabulary as fitted if the block replaces the head's random weights."""
        initial_hash = hash_weights("", self.pooling.weights)
        yield
        if self._vocabulary == "none" and hash_weights("", self.pooling.weights) != initial_hash:
            self.vocabulary = "fitted"

    def _get_symbolic_tensors(self) -> tuple[Any, keras.KerasTensor]:
        tensors = self._symbolic_tensors or self._trace_symbolic_tensors()
        self.__dict__["_symbolic_tensors"] = tensors  # Keras would wrap and track a plain assignment.
        return tensors

    def _invalidate_traces(self) -> None:
        """Discards the symbolic tensors and compiled functions after layers have changed."""
        self._symbolic_tensors = None
        reset_compiled_functions(self)

    def _trace_symbolic_tensors(self) -> tuple[Any, keras.KerasTensor]:
        """Returns a symbolic input and the corresponding output of this model's layers."""
        raise NotImplementedError

    def _get_info_fields(self) -> dict[str, Any]:
        """Returns the `ModelInfo` fields that depend on the subclass."""
        raise NotImplementedError

    def _get_head_sizes(self) -> dict[str, int]:
        """Returns the dimensions that another model needs to allocate this model's weights."""
        raise NotImplementedError

    def _read_legacy_head_sizes(self, store: Any) -> dict[str, int]:
        """Returns the head sizes of a weights file that does not store them."""
        return self._get_head_sizes()

    def _resize_head(self, sizes: dict[str, int]) -> None:
        """Allocates the weights of a head with `sizes`. Raises `InputError` if they are incompatible."""
        raise NotImplementedError
