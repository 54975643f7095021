"""The zoo's `<pooling>_<backbone>` presets and their recipes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_vlad.core.errors import make_unknown_name_error
from keras_vlad.specs.heads import HEADS, HeadSpec
from keras_vlad.specs.recipes import PlaceRecipe, SetRecipe, TrainingRecipe

RECOMMENDED_PRESET = "netvlad_dinov2_small"  # Best trade-off of speed and place recall in zoo/README.md.

# Display names of the face backbones that are ONNX files.
ONNX_EMBEDDERS = {"sface": "OpenCV's pretrained SFace", "onnx": "your own ONNX face embedder"}
_BACKBONE_TITLES = ONNX_EMBEDDERS | {"vectors": "the vectors of your own embedder"}


@dataclass(frozen=True)
class Preset:
    """One zoo model.

    Args:
        pooling: A key of `HEADS`.
        backbone: A key of `BACKBONES` or `ONNX_EMBEDDERS`, `"vectors"` for no backbone, or `None` for a
            user-supplied backbone.
        recipes: Recipes by name. `fit` uses `"default"` unless told otherwise.
        train_from: The lowest stage of a place model that `build` leaves trainable.
        settings: Overrides of the head layer's default arguments.
        release: A key of `PRETRAINED_MODELS`, for a published model. It is then the preset's name.
    """

    pooling: str
    backbone: str | None
    recipes: Mapping[str, TrainingRecipe]
    train_from: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    release: str | None = None

    @property
    def name(self) -> str:
        """The name that `zoo.build` accepts."""
        return self.release or (f"{self.pooling}_{self.backbone}" if self.backbone else self.pooling)

    @property
    def head(self) -> HeadSpec:
        """The specification of `pooling`."""
        return HEADS[self.pooling]

    @property
    def pools_sets(self) -> bool:
        """Whether this is a set model."""
        return self.head.pools_sets

    @property
    def summary(self) -> str:
        """A one-line description for listings."""
        backbone = _BACKBONE_TITLES.get(self.backbone or "", self.backbone)
        trained = ", as its authors trained it" if self.release else ""
        return f"{'face sets' if self.pools_sets else 'places'}: {self.head.title} on {backbone}{trained}"

    def get_recipe(self, name: str) -> TrainingRecipe:
        """Returns the recipe `name`, or raises `InputError` with a suggestion."""
        if name not in self.recipes:
            raise make_unknown_name_error("recipe", name, self.recipes)
        return self.recipes[name]


PAPER_RECIPE = PlaceRecipe(
    epochs=30,
    optimizer="sgd",
    learning_rate=1e-3,
    assignment_factor=1.0,
    trunk_learning_rate=1e-3,
    batch_size=4,
    loss="ranking",
    trust_headings=False,
    margin=0.1,
    positive_radius=10.0,
    negatives=10,
    share_tuples=False,
    min_radius=1.0,
    max_turn=180.0,
    monitor="val_recall_at_5",
)

_TRANSFORMERS = PlaceRecipe(trunk_learning_rate=5e-5)
# Without weight interpolation, these models lose recall in other domains.
_NETVLAD_ON_TRANSFORMERS = _TRANSFORMERS.with_overrides(
    trunk_blend=0.7, last_layer_factor=4.0, keep_starter_from=500, starter_blend=0.65, temperature=0.03
)
# At 1e-3 SALAD gains slightly on the training city, and loses 10 points in other domains.
_SALAD = PlaceRecipe(learning_rate=1.5e-4, assignment_factor=1.0)
_FACES = {"default": SetRecipe(), "long": SetRecipe(epochs=60), "paper": SetRecipe(loss="logistic")}
_VECTORS = {"default": SetRecipe(epochs=10), "paper": SetRecipe(epochs=10, loss="logistic")}
# Only the face weighting is trained, so that the embedder's threshold stays valid.
_PRETRAINED_FACES = {"default": SetRecipe(epochs=2, projection_factor=0)}

# Per backbone: the last stage, and `train_from` of the default and the long recipe.
_STAGES = {
    "vgg16": ("conv5", "conv5", "conv5"),
    "alexnet": ("conv5", "conv5", "conv2"),
    "resnet18": ("conv4", "pooling", "conv4"),
    "resnet50": ("conv4", "pooling", "conv4"),
    "mobilenetv3": ("conv5", "pooling", "conv5"),
    "dinov2_small": ("block11", "block12", "block9"),
    "dinov2_base": ("block11", "block12", "block9"),
    None: (None, "pooling", None),
}


def _create_recipes(default: PlaceRecipe, last: str | None, long: str | None) -> dict[str, PlaceRecipe]:
    return {
        "default": default,
        # Lower layers need a small learning rate to retain their pretrained features.
        "long": default.with_overrides(epochs=4, train_from=long, trunk_learning_rate=1e-5),
        "paper": PAPER_RECIPE.with_overrides(train_from=last),
    }


def _create_salad_presets() -> list[Preset]:
    recipes, tokens = _create_recipes(_SALAD, "block9", "block9"), {"class_token": True}
    megaloc = tokens | {"cluster_dim": 256, "output_dim": 8448}
    return [
        Preset("salad", "dinov2_small", recipes, "pooling", tokens),
        Preset("salad", "dinov2_base", recipes, "pooling", tokens),
        Preset("salad", "dinov2_base", recipes, "pooling", megaloc, release="megaloc"),
        Preset("salad", None, _create_recipes(_SALAD, None, None), "pooling"),
    ]


def _create_presets() -> list[Preset]:
    presets = []
    for backbone, (last, default, long) in _STAGES.items():
        recipe = _TRANSFORMERS if "dinov2" in str(backbone) else PlaceRecipe()
        recipes = _create_recipes(recipe, last, long)
        if recipe is _TRANSFORMERS:
            recipes["default"] = _NETVLAD_ON_TRANSFORMERS
        presets.append(Preset("netvlad", backbone, recipes, default))
        # Max pooling and GeM train almost only the backbone, and MobileNet's needs a high rate.
        if backbone == "mobilenetv3":
            recipe = recipe.with_overrides(trunk_learning_rate=1e-3)
        recipes = _create_recipes(recipe, last, long)
        presets += [Preset("max", backbone, recipes, last), Preset("gem", backbone, recipes, last)]
    presets += _create_salad_presets()
    for backbone in ("resnet18", "resnet50", "senet50", None):
        presets += [Preset("ghostvlad", backbone, _FACES), Preset("mean", backbone, _FACES)]
    presets += [Preset("ghostvlad", embedder, _PRETRAINED_FACES) for embedder in ONNX_EMBEDDERS]
    return [*presets, Preset("ghostvlad", "vectors", _VECTORS)]


PRESETS = {preset.name: preset for preset in _create_presets()}


def get_preset(name: str) -> Preset:
    """Returns the preset `name`, or raises `InputError` with a suggestion."""
    if name not in PRESETS:
        raise make_unknown_name_error("model", name, PRESETS)
    return PRESETS[name]
