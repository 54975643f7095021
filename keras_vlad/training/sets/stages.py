"""The training stages for identities: the backbone on single faces, then the head on sets."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import override

import keras
import numpy as np
from keras import ops

from keras_vlad.core.errors import InputError
from keras_vlad.data import Templates
from keras_vlad.layers.pooling import Tensor, l2_normalize
from keras_vlad.losses.classification import CosineMarginLoss, OneVersusAllLoss
from keras_vlad.metrics.verification import compute_tar_at_far
from keras_vlad.models import SetNetwork
from keras_vlad.numerics import normalization
from keras_vlad.specs.recipes import SetRecipe
from keras_vlad.training.backends.base import Subnetwork, TrainingBackend
from keras_vlad.training.optimizers import RECIPE_NAME, ScheduledAdam, ScheduledOptimizer
from keras_vlad.training.sets.sampling import FaceSampler, VectorSampler, pool_padded_sets
from keras_vlad.training.stage import BatchPlan, Logs, TrainingStage

FALSE_ACCEPT_RATE = 1e-2  # Validation reports the true-accept rate at this false-accept rate.
ADAPT_SAMPLES = 2000


class CosineClassifier(keras.layers.Layer):
    """Computes the cosine of each descriptor with each class. It is used only for training, and not saved."""

    def __init__(self, class_count: int, dim: int, seed: int) -> None:
        super().__init__(dtype="float32")
        initializer = keras.initializers.RandomNormal(stddev=0.01, seed=seed)
        self.prototypes = self.add_weight((class_count, dim), initializer)

    @override
    def call(self, descriptors: Tensor) -> Tensor:
        return ops.matmul(descriptors, ops.transpose(l2_normalize(self.prototypes)))


@dataclass(eq=False)
class IdentityStage(TrainingStage):
    """Base of both stages: classification of the training identities, and verification of `val`."""

    model: SetNetwork
    sampler: FaceSampler | VectorSampler
    val: Templates | None
    recipe: SetRecipe
    seed: int
    backend: TrainingBackend
    epochs: int

    monitor = "val_true_accept_rate"

    def __post_init__(self) -> None:
        model, recipe, people = self.model, self.recipe, self.sampler.people
        self.labels, replica_count = people.labels, self.backend.replica_count
        self.batch_size = math.ceil(min(recipe.batch_size, len(self.labels)) / replica_count) * replica_count
        steps = math.ceil(len(self.labels) / self.batch_size)
        self.steps = min(steps, recipe.steps_per_epoch or steps)
        with model.distribution_scope():
            self.classifier = CosineClassifier(len(people.names), model.vector_dim, self.seed)
        self.network = self._create_network()
        self.loss = keras.losses.get(model.loss)
        if getattr(self.loss, "name", None) == RECIPE_NAME:
            self.loss = OneVersusAllLoss() if recipe.loss == "logistic" else CosineMarginLoss()
        if not isinstance(self.loss, OneVersusAllLoss | CosineMarginLoss):
            raise InputError(
                "Training on identities requires CosineMarginLoss or OneVersusAllLoss. For another loss, "
                f"pass arrays or a tf.data.Dataset to `fit`. Received: loss={model.loss}"
            )

    @override
    def compute_objective(self, targets: Tensor, outputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss = ops.mean(self.loss.call(targets, outputs))
        is_correct = ops.equal(ops.cast(ops.argmax(outputs, axis=1), "int32"), targets)
        return loss, {"loss": loss, "accuracy": ops.mean(ops.cast(is_correct, "float32"))}

    def plan_rounds(self, epoch: int, rng: np.random.Generator) -> Iterator[list[BatchPlan]]:
        """Yields one round in which every face is the anchor of one item."""
        anchors = np.resize(rng.permutation(len(self.labels)), (self.steps, self.batch_size))
        yield [BatchPlan(self._plan_items(row, rng), self.labels[row].astype(np.int32)) for row in anchors]

    @abstractmethod
    def _create_network(self) -> Subnetwork: ...

    @abstractmethod
    def _plan_items(self, anchors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns one item per anchor. The last axis is `(index, augmentation seed, is_degraded)`."""

    def _compute_tar(self, pool: Callable, vectors: list[np.ndarray]) -> float:
        assert self.val is not None
        descriptors = pool_padded_sets(pool, vectors, self.val.tracks)
        rates = compute_tar_at_far(descriptors, self.val.pairs, self.val.is_genuine, [FALSE_ACCEPT_RATE])
        return rates[FALSE_ACCEPT_RATE]


class BackboneStage(IdentityStage):
    """Trains the backbone to classify single faces. Validation uses mean pooling."""

    name = "single faces"
    restores_best = False  # Mean pooling over degraded faces gives a noisy metric; the last epoch is better.
    sampler: FaceSampler

    def _create_network(self) -> Subnetwork:
        backbone, classifier = self.model.trunk, self.classifier
        layers = [backbone, classifier]
        return Subnetwork(lambda x: classifier(backbone(ops.cast(x, "float32"), training=True)), layers)

    def _plan_items(self, anchors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        is_degraded = rng.random(len(anchors)) < self.recipe.trunk_degraded
        return np.stack([anchors, rng.integers(2**31, size=len(anchors)), is_degraded], axis=-1)

    @override
    def create_optimizer(self) -> ScheduledOptimizer:
        return ScheduledAdam(self.recipe.trunk_learning_rate, [1] * len(self.network.trainable_variables))

    @override
    def load_inputs(self, items: np.ndarray) -> Tensor:
        return self.sampler.load_augmented_faces(items)

    @override
    def compute_validation_metrics(self) -> Logs:
        if not self.val:
            return {}
        return {self.monitor: self._compute_tar(_pool_mean, self.sampler.embed_templates(self.val))}


@dataclass(eq=False)
class SetStage(IdentityStage):
    """Trains the head on sets with degraded members, with the backbone frozen."""

    needs_adaptation: bool

    name = "sets"
    _val_vectors: list[np.ndarray] | None = None

    def _create_network(self) -> Subnetwork:
        layers = [self.model.pooling, *self.model.projection.layers, self.classifier]
        return Subnetwork(lambda x: self.classifier(self.model.forward_head(x, training=True)), layers)

    def _plan_items(self, anchors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        indices = self.sampler.sample_sets(anchors, self.recipe.set_size, rng)
        is_degraded = rng.random(indices.shape) < self.recipe.degraded
        is_degraded[:, 0] = False  # A set of only degraded faces gives no training signal.
        return np.stack([indices, rng.integers(2**31, size=indices.shape), is_degraded], axis=-1)

    def initialize_weights(self) -> None:
        """Adapts the head if necessary, and sets each prototype to the descriptor of up to 8 clean faces."""
        if self.needs_adaptation:
            self._val_vectors = None  # They were computed before the backbone was trained.
            self.adapt_head()
        if self.epochs:
            labels, counts = np.unique(self.labels, return_counts=True)
            groups = np.split(np.argsort(self.labels, kind="stable"), counts.cumsum()[:-1])
            vectors = self.sampler.load_clean_vectors(np.concatenate([group[:8] for group in groups]))
            sets = np.split(vectors, counts.clip(max=8).cumsum()[:-1])
            prototypes = np.array(self.classifier.prototypes.numpy())
            prototypes[labels] = pool_padded_sets(self.model.forward_head, sets, None)
            self.classifier.prototypes.assign(prototypes)

    def adapt_head(self) -> None:
        """Initializes the head as a centered mean whose ghost clusters absorb low-quality members."""
        pooling, (dense, norm), dim = self.model.pooling, self.model.projection.layers, self.model.vector_dim
        clean, degraded = self.sampler.sample_by_quality(ADAPT_SAMPLES, np.random.default_rng(self.seed))
        samples = np.resize(clean, (max(len(clean), pooling.clusters), dim))
        pooling.adapt(samples, ghost_samples=degraded, seed=self.seed)
        pooling.centres.assign(np.zeros(pooling.centres.shape))
        dense.set_weights([np.tile(np.eye(dim), (pooling.clusters, 1))])
        outputs = ops.convert_to_numpy(dense(pooling(clean[:, None])))
        variance = outputs.var(axis=0) + 1e-3 * outputs.var()
        norm.set_weights([np.sqrt(variance / variance.mean()), np.zeros(dim), outputs.mean(axis=0), variance])
        self.model.vocabulary = "fitted"

    def create_optimizer(self) -> ScheduledOptimizer:
        """As in the paper, the assignment trains much faster than the other weights, which would overfit."""
        assignment_ids = {id(self.model.pooling.kernel), id(self.model.pooling.bias)}
        variables, factor = self.network.trainable_variables, self.recipe.projection_factor
        factors = [1 if id(variable) in assignment_ids else factor for variable in variables]
        return ScheduledAdam(self.recipe.learning_rate, factors)

    @override
    def load_inputs(self, items: np.ndarray) -> Tensor:
        return self.sampler.load_vectors(items.reshape(-1, 3)).reshape(*items.shape[:2], -1)

    @override
    def compute_validation_metrics(self) -> Logs:
        if not self.val:
            return {}
        self._val_vectors = vectors = self._val_vectors or self.sampler.embed_templates(self.val)
        rate = self._compute_tar(self.model.forward_head, vectors)
        return {self.monitor: rate, "val_gain_over_mean": rate - self._compute_tar(_pool_mean, vectors)}


def _pool_mean(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return normalization.l2_normalize((normalization.l2_normalize(vectors) * weights[..., None]).sum(axis=1))
