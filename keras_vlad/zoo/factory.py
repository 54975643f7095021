"""Builds a compiled model from a preset name."""

from dataclasses import replace

import keras

from keras_vlad import layers
from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.downloads import is_hub_address, resolve_local_path
from keras_vlad.core.errors import InputError
from keras_vlad.layers.pooling import Clustering, Pooling
from keras_vlad.media.crops import FACE_SIZE
from keras_vlad.media.resize import ResizeRule
from keras_vlad.specs import presets
from keras_vlad.specs.presets import ONNX_EMBEDDERS, PRESETS, Preset
from keras_vlad.zoo.backbones import BuiltBackbone, build_backbone, is_keras_file
from keras_vlad.zoo.importers import is_published_model, read_published_model
from keras_vlad.zoo.model import ZooModel
from keras_vlad.zoo.onnx_faces import build_onnx_face_model
from keras_vlad.zoo.place_model import PlaceModel
from keras_vlad.zoo.pretrained_codebooks import load_codebook
from keras_vlad.zoo.set_model import SetModel, build_face_embedder

type _Backbone = str | keras.Model


def build(
    name: str,
    *,
    weights: StrPath | None = "pretrained",
    backbone: str | keras.Model | None = None,
    clusters: int | None = None,
    ghosts: int | None = None,
    image_size: tuple[int, int] | None = None,
    scaling: str | None = None,
) -> ZooModel:
    """Builds and compiles a zoo model.

    Args:
        name: `<pooling>_<backbone>`, as listed by `keras-vlad models`, or `<pooling>` with `backbone`.
        weights: `"pretrained"` (or `"imagenet"`) for the preset's default: backbone weights, or a whole
            published model such as `megaloc`. `None` for random initialization. Otherwise a file or
            `hf://owner/name` with either kind of weights, or `"pitts30k"`, `"tokyotm"` or `"mapillary"`.
        backbone: A Keras Applications name, or a Keras model that takes RGB in [0, 255].
        clusters: Number of clusters. Defaults to 64 for places and 8 for sets.
        ghosts: Number of ghost clusters. Defaults to 1 for `ghostvlad` and 0 for `netvlad`.
        image_size: `(height, width)` to resize every image to, in the loader and in the graph. By default
            the loader scales images to the preset's area and preserves their aspect ratio.
        scaling: Input scaling of the embedder of `ghostvlad_onnx`: `"arcface"`, `"imagenet"` or `"raw"`.

    Example:
        >>> model = build("gem_mobilenetv3", weights=None)
        >>> model.embed([np.zeros((240, 320, 3), np.uint8)]).shape
        (1, 112)
    """
    hub_address = str(weights) if is_hub_address(weights) else None
    weights = _resolve_weights(presets.get_preset(name), weights)
    preset, resolved_backbone = _resolve_preset(name, backbone, weights)
    pooling, fixed_rule = _create_pooling(preset, clusters, ghosts), _parse_image_size(image_size)
    model: ZooModel
    if preset.backbone in ONNX_EMBEDDERS:
        if fixed_rule:
            raise InputError(f"{preset.name} reads its input size from its file. Omit `image_size`.")
        model = build_onnx_face_model(preset, weights, scaling, pooling)
    elif scaling:
        raise InputError(f"`scaling` is for ghostvlad_onnx only, not {preset.name}. Received: {scaling=}.")
    elif preset.pools_sets:
        model = _build_set_model(preset, resolved_backbone, weights, pooling, fixed_rule)
    elif weights and (preset.release or is_published_model(weights)):
        model = _build_published_model(preset, weights, clusters, ghosts, fixed_rule)
    else:
        model = _build_place_model(preset, resolved_backbone, weights, pooling, fixed_rule)
    model.origin = hub_address or model.origin
    if fixed_rule:
        _check_image_size(model, fixed_rule)
    # A user-defined backbone keeps its `trainable` flags.
    if isinstance(model, PlaceModel) and preset.train_from and not isinstance(backbone, keras.Model):
        model.train_from(preset.train_from)
    model.compile()
    return model


def _resolve_weights(preset: Preset, weights: StrPath | None) -> StrPath | None:
    """Returns a local path, a release name, `"imagenet"` for the backbone's default weights, or `None`."""
    if weights in ("pretrained", "imagenet"):
        return preset.release or "imagenet"
    default_filename = "model.onnx" if preset.backbone in ONNX_EMBEDDERS else "model.safetensors"
    return weights and resolve_local_path(weights, default_filename)


def _parse_image_size(image_size: tuple[int, int] | None) -> ResizeRule | None:
    if image_size is None:
        return None
    if isinstance(image_size, int | str) or len(image_size) != 2:
        raise InputError(f"`image_size` must be (height, width), as in (480, 640). Received: {image_size=}.")
    return ResizeRule("fixed", int(image_size[0]), int(image_size[1]))


def _check_image_size(model: ZooModel, rule: ResizeRule) -> None:
    if min(rule.height, rule.width) < model.min_size:
        raise InputError(f"{model.name} needs sides of at least {model.min_size} pixels. Received: {rule}.")
    if isinstance(model, PlaceModel):  # The head raises if this size gives it too few patches.
        features = model.trunk.compute_output_spec(keras.KerasTensor((1, rule.height, rule.width, 3)))
        model.pooling.compute_output_shape(features.shape)


def _resolve_preset(
    name: str, backbone: _Backbone | None, weights: StrPath | None
) -> tuple[Preset, _Backbone]:
    """Returns the preset and the backbone to build."""
    preset = presets.get_preset(name)
    if (preset.backbone is None) == (backbone is None):
        example = preset.name if preset.backbone else f"{preset.pooling}_resnet18"
        raise InputError(
            f"Specify the backbone once: build({example!r}) or build({preset.pooling!r}, backbone=...). "
            f"Received: {name=}, {backbone=}."
        )
    if isinstance(backbone, str):
        preset = PRESETS.get(f"{name}_{backbone}", preset)
    # A Keras weights file selects Keras' ResNet50, to which the preset's stages and recipes do not apply.
    if is_keras_file(weights) and preset.backbone == "resnet50":
        return PRESETS[preset.pooling], preset.backbone
    return preset, preset.backbone or backbone


def _create_pooling(preset: Preset, clusters: int | None, ghosts: int | None) -> Pooling:
    """Returns the preset's head, unbuilt."""
    head = preset.head
    class_name, config = head.layer, {**head.settings, **preset.settings}
    if (clusters and "clusters" not in config) or (ghosts and not head.ghost_layer):
        unsupported = "ghosts" if "clusters" in config else "vocabulary"
        raise InputError(f"{preset.name} has no {unsupported}. Received: {clusters=}, {ghosts=}.")
    if clusters is not None and "clusters" in config:
        config["clusters"] = clusters
    if head.ghost_layer and ghosts not in (None, config.get("ghosts", 0)):
        class_name, config["ghosts"] = head.ghost_layer, ghosts
    return getattr(layers, class_name)(**config, name="pooling")


def _build_place_model(
    preset: Preset, backbone: _Backbone, weights: StrPath | None, pooling: Pooling, rule: ResizeRule | None
) -> PlaceModel:
    built = build_backbone(backbone, weights=weights, class_token=preset.settings.get("class_token", False))
    rule = rule or ResizeRule("area", *built.image_size, multiple=built.stride)
    model = _create_model(PlaceModel, preset, built, pooling, rule)
    if weights == "imagenet" and isinstance(pooling, Clustering) and load_codebook(pooling, preset.name):
        model.vocabulary = "starter"
    return model


def _build_published_model(
    preset: Preset, weights: StrPath, clusters: int | None, ghosts: int | None, rule: ResizeRule | None
) -> PlaceModel:
    published = read_published_model(weights)
    if preset.name != published.preset or ghosts or clusters not in (None, published.pooling.clusters):
        raise InputError(
            f"{weights} holds {published.preset} with {published.pooling.clusters} clusters and no ghosts. "
            "Build it under that name, and omit `clusters` and `ghosts`."
        )
    model = _create_model(PlaceModel, preset, published.backbone, published.pooling, rule or published.resize)
    model.vocabulary = "fitted"
    model.set_whitening(published.whitening)
    return model


def _build_set_model(
    preset: Preset, backbone: _Backbone, weights: StrPath | None, pooling: Pooling, rule: ResizeRule | None
) -> SetModel:
    if backbone == "vectors":
        if rule or weights not in ("imagenet", None):
            raise InputError(f"{preset.name} has no backbone. It takes neither `weights` nor `image_size`.")
        return SetModel(preset.name, None, pooling, resize_rule=None, min_size=1, origin="a head of its own")
    rule = rule or ResizeRule("fixed", FACE_SIZE, FACE_SIZE)
    built = build_backbone(backbone, weights=weights, include_last_stage=True)
    built = replace(built, model=build_face_embedder(built.model, rule))
    return _create_model(SetModel, preset, built, pooling, rule)


def _create_model[T: ZooModel](
    cls: type[T], preset: Preset, built: BuiltBackbone, head: Pooling, rule: ResizeRule
) -> T:
    return cls(preset.name, built.model, head, resize_rule=rule, min_size=built.min_size, origin=built.origin)
