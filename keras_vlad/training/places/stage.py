"""The training stage for places: tuple mining on cached features, and a pair loss."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import override

import numpy as np
from keras import ops

from keras_vlad.core.errors import InputError, TrainingError
from keras_vlad.core.log import log_info
from keras_vlad.data import Places
from keras_vlad.data.deduplication import has_positive_pair
from keras_vlad.layers.pooling import Tensor
from keras_vlad.losses.pairs import ContrastiveLoss, MultiSimilarityLoss, PairLoss, RankingLoss
from keras_vlad.metrics.confidence_intervals import warn_if_small_sample
from keras_vlad.metrics.recall import compute_recall_logs
from keras_vlad.models import PlaceNetwork
from keras_vlad.specs.recipes import PlaceRecipe
from keras_vlad.training.augmentation import augment_place_image
from keras_vlad.training.backends import create_backend
from keras_vlad.training.backends.base import Subnetwork
from keras_vlad.training.cache import FeatureCache
from keras_vlad.training.features import FeatureLoader, find_most_common_size
from keras_vlad.training.frozen_backbone import FrozenBackbone, chain_layers, split_frozen_layers
from keras_vlad.training.kmeans_init import MAX_IMAGES, sample_descriptors
from keras_vlad.training.optimizers import RECIPE_NAME, PaperSGD, ScheduledAdam, ScheduledOptimizer
from keras_vlad.training.places.dim_reduction import drop_whitening
from keras_vlad.training.places.mining import TupleMiner
from keras_vlad.training.stage import BatchPlan, FitOptions, Logs, TrainingStage, assign_values, copy_values

COLLAPSE_DISTANCE = 1e-4  # Mean squared distance to the negatives below which descriptors have collapsed.


class PlaceStage(TrainingStage):
    """Trains a place model's pooling layer and the trainable part of its backbone.

    A batch needs one image size, so training images are stretched to the most common size. Validation uses
    the inference resize rule and full precision, so that its metrics match the saved model.
    """

    name = "places"

    def __init__(
        self, model: PlaceNetwork, train: Places, val: Places | None, recipe: PlaceRecipe, options: FitOptions
    ) -> None:
        self.model, self.recipe, self.seed = model, recipe, options.seed
        self.backend = backend = create_backend(model)
        self.epochs, self.monitor = recipe.epochs, recipe.monitor
        self.miner, self.val = TupleMiner(train, recipe), val
        self.loss = _select_loss(model, self.miner)
        log_info(self.miner.check_queries())
        self.mining_state = (self.miner.hard_negatives,)
        steps = math.ceil(len(self.miner.queries) / recipe.batch_size)
        self.steps = min(steps, recipe.steps_per_epoch or steps)
        if val is not None:
            if not has_positive_pair(val):
                raise InputError("No validation query has a positive in the database. Check the positions.")
            warn_if_small_sample(len(val.queries), "validation queries")

        frozen_layers, top_layers = split_frozen_layers(model.trunk)
        self.backbone_top = top = chain_layers(top_layers)
        self.network = Subnetwork(lambda x: model.pooling(top.call(x)), [*top_layers, model.pooling])
        self.forward = backend.compile_forward(self.network)
        val_images = val.photos if val else []
        frozen = FrozenBackbone(frozen_layers, backend, len(train.photos) + len(val_images))
        cache = FeatureCache(options.cache_gb * 1e9, ops.convert_to_tensor if backend.on_gpu else np.array)
        train_rule = find_most_common_size(train.photos, model.resize_rule)
        self.train_loader = FeatureLoader(train.photos, train_rule, frozen.run_reduced_precision, cache)
        self.val_loader = FeatureLoader(val_images, model.resize_rule, frozen.run, cache)

        min_queries = math.inf if recipe.keep_starter_from is None else recipe.keep_starter_from
        has_enough_data = recipe.epochs > 0 and len(self.miner.queries) >= min_queries
        self.keeps_codebook = model.vocabulary == "starter" and has_enough_data
        blends = [(variable, recipe.trunk_blend) for variable in top.trainable_variables]
        if self.keeps_codebook:
            blends += [(variable, recipe.starter_blend) for variable in model.pooling.trainable_variables]
        self.blended_variables = [variable for variable, factor in blends if factor < 1]
        self.blend_factors = [factor for _, factor in blends if factor < 1]
        self.initial_values = copy_values(self.blended_variables)

    def prepare_model(self) -> None:
        """Fits the vocabulary if necessary. The features that this computes stay cached for training."""
        if self.model.needs_adaptation or self.epochs:
            drop_whitening(self.model)
        if self.model.needs_adaptation and not self.keeps_codebook:
            rng = np.random.default_rng(self.seed)
            indices = rng.permutation(len(self.train_loader.images))[:MAX_IMAGES]
            forward = self.backend.compile_forward(self.backbone_top)
            batches = self.train_loader.iterate_batches(indices)
            items = (item for _, batch in batches for item in forward(batch))
            self.model.pooling.adapt(sample_descriptors(items, len(indices), rng), seed=self.seed)
            self.model.vocabulary = "fitted"

    def restore_mining_state(self, arrays: Sequence[np.ndarray]) -> None:
        """Restores the cached negatives. They are only candidates, so shifted indices are harmless."""
        if (stored := arrays[0]).shape == self.miner.hard_negatives.shape:
            self.miner.hard_negatives[:] = np.where(np.isin(stored, self.miner.places.database), stored, -1)

    @contextmanager
    def inference_weights_scope(self) -> Iterator[None]:
        """Interpolates between the initial and the trained weights (WiSE-FT, Wortsman et al. 2022)."""
        trained_values = copy_values(self.blended_variables)
        blends = zip(self.initial_values, trained_values, self.blend_factors, strict=True)
        assign_values(self.blended_variables, [old + factor * (new - old) for old, new, factor in blends])
        try:
            yield
        finally:
            assign_values(self.blended_variables, trained_values)

    @override
    def compute_objective(self, targets: Tensor, outputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return self.loss.compute_objective(targets, outputs)

    @override
    def create_optimizer(self) -> ScheduledOptimizer:
        recipe, last_layer = self.recipe, self.model.trunk.layers[-1]
        backbone_factor = recipe.trunk_learning_rate / recipe.learning_rate if recipe.learning_rate else 0
        by_id = dict.fromkeys(map(id, last_layer.variables), backbone_factor * recipe.last_layer_factor)
        for variable in self.model.pooling.variables:
            by_id[id(variable)] = recipe.assignment_factor if variable.name in ("kernel", "bias") else 1
        factors = [by_id.get(id(variable), backbone_factor) for variable in self.network.trainable_variables]
        return (PaperSGD if recipe.optimizer == "sgd" else ScheduledAdam)(recipe.learning_rate, factors)

    @override
    def get_learning_rate_multiplier(self, epoch: float) -> float:
        is_paper = self.recipe.optimizer == "sgd"
        return 0.5 ** (epoch // 5) if is_paper else super().get_learning_rate_multiplier(epoch)

    @override
    def plan_rounds(self, epoch: int, rng: np.random.Generator) -> Iterator[list[BatchPlan]]:
        miner, batch_size, backend = self.miner, self.recipe.batch_size, self.backend
        # The paper doubles the mining interval whenever it halves the learning rate.
        multiplier = self.get_learning_rate_multiplier(epoch) if self.recipe.optimizer == "sgd" else 1
        order = rng.permutation(len(miner.queries))[: self.steps * batch_size]
        round_count = math.ceil(len(order) / (self.recipe.refresh / multiplier))
        round_size = math.ceil(len(order) / round_count / batch_size) * batch_size
        for offsets in np.split(order, range(round_size, len(order), round_size)):
            if isinstance(self.loss, MultiSimilarityLoss):
                tuples = miner.sample_groups(offsets, rng)
            else:
                margin = self.loss.margin if isinstance(self.loss, RankingLoss) else np.inf
                tuples = miner.mine_tuples(offsets, self._score_pairs, margin, rng)
            plans = []
            for batch_tuples in batched(filter(len, tuples), batch_size, strict=False):
                plan = miner.build_batch(batch_tuples, backend.replica_count, backend.get_padded_size)
                augmentation_seeds = rng.integers(2**31, size=len(plan.items))
                plans.append(BatchPlan(np.c_[plan.items, augmentation_seeds], plan.targets))
            yield plans

    @override
    def load_inputs(self, items: np.ndarray) -> Tensor:
        indices, seeds = items.T
        if not self.recipe.augment:
            return self.train_loader.load_features(indices)
        augmented = {
            offset: augment_place_image(image, seeds[offset])
            for offsets, images in self.train_loader.load_images(indices)
            for offset, image in zip(offsets, images, strict=True)
        }
        return self.train_loader.extract_features(np.stack([augmented[i] for i in range(len(items))]))

    def compute_descriptors(self, loader: FeatureLoader, indices: np.ndarray, task: str) -> np.ndarray:
        """Returns the unwhitened descriptors of the images at `indices`, with the current weights."""
        return self.backend.map_across_workers(partial(loader.map_features, self.forward, task=task), indices)

    @override
    def compute_validation_metrics(self) -> Logs:
        if self.val is None:
            return {}
        descriptors = self.compute_descriptors(self.val_loader, np.arange(len(self.val)), "Validating")
        if self.model.whitening:
            descriptors = ops.convert_to_numpy(self.model.whitening(descriptors))
        return compute_recall_logs(descriptors, self.val.get_ground_truth(), "val_")

    @override
    def check_collapse(self, logs: Logs) -> None:
        if logs["active_triplets"] and logs["negative_distance"] < COLLAPSE_DISTANCE:
            raise TrainingError(
                "Training collapsed: all images have the same descriptor (negative_distance="
                f"{abs(logs['negative_distance']):.1g}). Lower `learning_rate`, or train fewer layers."
            )

    def _score_pairs(self, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Returns cosine similarities. Candidate descriptors are discarded after each batch."""
        query_descriptors = self.compute_descriptors(self.train_loader, queries, "Mining: queries")

        def score_batch(features: Tensor) -> np.ndarray:
            return self.forward(features) @ query_descriptors.T

        score_shard = partial(self.train_loader.map_features, score_batch, task="Mining: database")
        return self.backend.map_across_workers(score_shard, candidates).T


def _select_loss(model: PlaceNetwork, miner: TupleMiner) -> PairLoss:
    """Returns the user-compiled loss, or else the recipe's."""
    if getattr(model.loss, "name", None) == RECIPE_NAME:
        tuple_loss = "contrastive" if miner.trusts_headings else "ranking"
        name = miner.recipe.loss or ("multi_similarity" if miner.places.kind == "places" else tuple_loss)
        if name == "ranking":
            return RankingLoss(miner.recipe.margin)
        return ContrastiveLoss(miner.recipe.temperature) if name == "contrastive" else MultiSimilarityLoss()
    if not isinstance(model.loss, PairLoss):
        raise InputError(
            "Training on places requires RankingLoss, ContrastiveLoss or MultiSimilarityLoss. For another "
            f"loss, pass arrays or a tf.data.Dataset to `fit`. Received: loss={model.loss}"
        )
    return model.loss
