"""Training hyperparameters. Any field can be passed to `model.fit` by name."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from keras_vlad.core.errors import InputError, make_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe:
    """The settings common to all recipes.

    Args:
        epochs: Passes over the data.
        learning_rate: For the pooling layer and the layers after it.
        trunk_learning_rate: For the backbone's trainable layers.
        batch_size: Tuples, places or sets per step.
        steps_per_epoch: Limits an epoch to a random subset of the data.
        validation_split: Fraction held out if there is no validation data. `None` is 0.2, capped at about
            5,000 images. 0 trains on all the data, without validation.
    """

    epochs: int
    learning_rate: float
    trunk_learning_rate: float
    batch_size: int
    steps_per_epoch: int | None = None
    validation_split: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            self._require(field.name, not isinstance(value, int | float) or value >= 0, "0 or more")
        for name in ("batch_size", "steps_per_epoch"):
            self._require(name, getattr(self, name) != 0, "positive")
        self._require("validation_split", (self.validation_split or 0) <= 0.5, "at most 0.5")

    def with_overrides(self, **settings: Any) -> Self:
        """Returns a copy with the given fields replaced."""
        field_names = [field.name for field in fields(self)]
        for name in settings.keys() - field_names:
            raise make_unknown_name_error("training setting", name, field_names)
        return replace(self, **settings)

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise InputError(f"`{name}` must be {expected}. Received: {name}={getattr(self, name)!r}")


@dataclass(frozen=True, kw_only=True)
class PlaceRecipe(TrainingRecipe):
    """The training settings of a place model.

    Args:
        train_from: The lowest trainable stage or layer of the backbone, or `"pooling"` to freeze it all.
            `None` follows the layers' own `trainable` flags.
        trunk_blend: Interpolation factor from the initial (0) to the trained (1) backbone weights, applied
            for validation and saving. Values below 1 reduce forgetting.
        last_layer_factor: Multiplies `trunk_learning_rate` for the backbone's last layer.
        keep_starter_from: From this many queries, training starts from the pretrained vocabulary, which
            starts below k-means and ends above it. `None` always uses k-means.
        starter_blend: Like `trunk_blend`, for a head that starts from the pretrained vocabulary.
        optimizer: `"adam"` with cosine decay, or the paper's `"sgd"`, whose rate halves every 5 epochs.
        assignment_factor: Multiplies `learning_rate` for NetVLAD's assignment, whose weights start that much
            larger than the centers.
        loss: `"ranking"` or `"contrastive"` on mined tuples, or `"multi_similarity"` on groups of images.
            `None` selects the last for data grouped by place, the second with trusted headings, or the first.
        trust_headings: Whether a nearby image with a similar heading certainly shows the query's place. Any
            such image can then be a tuple's positive; otherwise only the most similar one can.
        margin: Margin of the ranking loss, on squared distances.
        temperature: Temperature of the contrastive loss.
        positive_radius: Maximum distance of a potential positive, in meters. `None` is 10, or
            `0.8 * negative_radius` with trusted headings.
        negative_radius: Minimum distance of a negative, in meters.
        min_radius: Closer images are not positives: in Street View they are the query's own panorama.
        other_date: The Time Machine rule: if images have dates, a positive must have a different date.
        max_turn: If images have headings, the maximum heading difference of a positive, in degrees.
        negatives: Maximum number of hard negatives per tuple.
        share_tuples: Whether the loss includes pairs across the tuples of a batch.
        refresh: Queries per mining round. Descriptors are recomputed for each round.
        augment: Whether to apply random crops and color jitter. Frozen layers then run at every step.
        monitor: The metric that selects the best epoch.
    """

    epochs: int = 3
    learning_rate: float = 2e-3
    assignment_factor: float = 50.0
    trunk_learning_rate: float = 2e-5
    batch_size: int = 8
    train_from: str | None = None
    trunk_blend: float = 1.0
    last_layer_factor: float = 1.0
    keep_starter_from: int | None = None
    starter_blend: float = 1.0
    optimizer: Literal["adam", "sgd"] = "adam"
    loss: Literal["ranking", "contrastive", "multi_similarity"] | None = None
    trust_headings: bool = True
    margin: float = 0.15
    temperature: float = 0.05
    positive_radius: float | None = None
    negative_radius: float = 25.0
    min_radius: float = 0.0
    other_date: bool = True
    max_turn: float = 60.0
    negatives: int = 2
    share_tuples: bool = True
    refresh: int = 1000
    augment: bool = False
    monitor: str = "val_recall_at_1"

    def __post_init__(self) -> None:
        super().__post_init__()
        radius = self.get_positive_radius(trusts_headings=False)
        self._require("negative_radius", radius <= self.negative_radius, f"at least positive_radius={radius}")
        for name in ("trunk_blend", "starter_blend"):
            self._require(name, getattr(self, name) <= 1, "in [0, 1]")
        self._require("temperature", self.temperature > 0, "positive")
        for name in ("negatives", "refresh"):
            self._require(name, getattr(self, name) >= 1, "1 or more")
        self._require("optimizer", self.optimizer in ("adam", "sgd"), "'adam' or 'sgd'; compile any other")
        losses = None, "ranking", "contrastive", "multi_similarity"
        self._require("loss", self.loss in losses, f"one of {losses}")
        metrics = "val_recall_at_1", "val_recall_at_5", "val_recall_at_10"
        self._require("monitor", self.monitor in metrics, f"one of {metrics}")

    def get_positive_radius(self, *, trusts_headings: bool) -> float:
        """Returns `positive_radius`, or its default for data with or without trusted headings."""
        if self.positive_radius is not None:
            return self.positive_radius
        return 0.8 * self.negative_radius if trusts_headings else 10.0


@dataclass(frozen=True, kw_only=True)
class SetRecipe(TrainingRecipe):
    """The training settings of a set model: the backbone on single faces, then the head on sets.

    Args:
        set_epochs: How many of `epochs` train the head. The default is an eighth, or all without a backbone.
        projection_factor: Multiplies `learning_rate` for the head's weights other than the assignment.
        set_size: Members per training set.
        degraded: Fraction of a set's faces that are degraded.
        trunk_degraded: Fraction of the first stage's single faces that are degraded.
        loss: `"cosine_margin"`, or the paper's one-versus-all `"logistic"`.
    """

    epochs: int = 16
    learning_rate: float = 3e-2
    trunk_learning_rate: float = 2e-3
    batch_size: int = 64
    set_epochs: int | None = None
    projection_factor: float = 3e-3
    set_size: int = 4
    degraded: float = 0.5
    trunk_degraded: float = 0.0
    loss: Literal["cosine_margin", "logistic"] = "cosine_margin"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("set_size", self.set_size >= 2, "2 or more, to train the ghost clusters")
        for name in ("degraded", "trunk_degraded"):
            self._require(name, getattr(self, name) <= 1, "in [0, 1]")
        self._require("loss", self.loss in ("cosine_margin", "logistic"), "'cosine_margin' or 'logistic'")

    def count_head_epochs(self, epochs: int) -> int:
        """Returns how many of `epochs` train the head."""
        return min(epochs // 2, -(-epochs // 8)) if self.set_epochs is None else min(self.set_epochs, epochs)
