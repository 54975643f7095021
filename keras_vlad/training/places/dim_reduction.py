"""Reduces a place model's descriptor dimension with a whitening fitted on the user's images."""

from collections.abc import Callable, Sequence

import numpy as np

from keras_vlad.core.disk_space import format_size
from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_info
from keras_vlad.data import Places
from keras_vlad.layers import Whitening
from keras_vlad.media.image_loading import ImageInput
from keras_vlad.models import PlaceNetwork
from keras_vlad.numerics import whitening
from keras_vlad.specs.recipes import PlaceRecipe
from keras_vlad.training.places.mining import TupleMiner

_MAX_POSITIVES_PER_QUERY = 32


def validate_reduced_dim(model: PlaceNetwork, dim: int, image_count: int) -> None:
    """Raises `InputError` if `image_count` images are too few to fit `dim` dimensions."""
    whitening.check_output_dim(dim, min(image_count, whitening.MAX_FIT_IMAGES), model.pooled_dim)
    if image_count < (min_count := whitening.get_min_image_count(dim)):
        raise InputError(
            f"dim={dim} requires at least {min_count:,} images to preserve recall. Add images, or omit "
            f"`dim`. Received: {image_count:,} images"
        )


def reduce_dimension(
    model: PlaceNetwork, data: Places | Sequence[ImageInput], dim: int, seed: int, embed: Callable
) -> None:
    """Fits a whitening to `dim` dimensions on a seeded sample of `data`, replacing any that `model` has.

    `embed` maps indices of `data` to unwhitened descriptors, with NaN for an unreadable image. `Places` also
    provide positive pairs, for the within-place covariance.
    """
    validate_reduced_dim(model, dim, len(data))
    indices = np.sort(np.random.default_rng(seed).permutation(len(data))[: whitening.MAX_FIT_IMAGES])
    count, input_dim, previous_whitening = len(indices), model.pooled_dim, model.whitening
    memory = format_size(4 * (2 * count * input_dim + 3 * min(count, input_dim) ** 2 + 2 * input_dim * dim))
    log_info(f"Reducing {input_dim} dimensions to {dim}, on {count} images, in {memory} of memory.")
    model.set_whitening(None)
    try:
        descriptors = embed(indices)
    finally:
        model.set_whitening(previous_whitening)
    readable, pairs = ~np.isnan(descriptors[:, 0]), None
    descriptors = descriptors[readable]
    if isinstance(data, Places):
        pairs = find_positive_pairs(data.drop_indices(np.setdiff1d(np.arange(len(data)), indices[readable])))
    transform = whitening.fit_shrinkage_whitening(descriptors, dim, pairs)
    model.set_whitening(Whitening(dim)).set_weights([transform.kernel, transform.bias])


def drop_whitening(model: PlaceNetwork) -> None:
    """Removes a whitening that was fitted to weights that are about to change."""
    if model.whitening:
        log_info(f"Dropped the whitening, which is now stale. Refit it with dim={model.whitening.dim}.")
        model.set_whitening(None)


def find_positive_pairs(places: Places) -> np.ndarray:
    """Returns the `(pairs, 2)` indices of queries and their positives under the default recipe."""
    miner = TupleMiner(places, PlaceRecipe())
    pairs = [
        (query, positive)
        for query, positives in zip(miner.queries, miner.positives, strict=True)
        for positive in positives[:: len(positives) // _MAX_POSITIVES_PER_QUERY + 1]
    ]
    return np.array(pairs, int).reshape(-1, 2)
