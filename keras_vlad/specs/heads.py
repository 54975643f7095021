"""Specifications of the heads that pool local features into one descriptor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class HeadSpec:
    """The properties of a head that are available without building it.

    Args:
        title: Display name.
        layer: Class name in `keras_vlad.layers`.
        settings: Arguments of that layer. `build` can override `clusters` if it is present.
        ghost_layer: Class to use if `build` receives `ghosts`. `None` means that `ghosts` is unsupported.
        pools_sets: Whether it pools the faces of a set, as opposed to the patches of one image.
    """

    title: str
    layer: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    ghost_layer: str | None = None
    pools_sets: bool = False


HEADS = {
    "netvlad": HeadSpec("NetVLAD", "NetVLAD", {"clusters": 64}, ghost_layer="GhostVLAD"),
    "salad": HeadSpec("SALAD", "SALAD", {"clusters": 64}),
    "max": HeadSpec("max pooling", "MaxPool"),
    "gem": HeadSpec("GeM", "GeM"),
    # Without intra-normalization, the head can be initialized as a weighted mean of the faces.
    "ghostvlad": HeadSpec(
        "GhostVLAD",
        "GhostVLAD",
        {"clusters": 8, "ghosts": 1, "intra_normalize": False},
        ghost_layer="GhostVLAD",
        pools_sets=True,
    ),
    "mean": HeadSpec("the mean", "MeanPool", pools_sets=True),
}
