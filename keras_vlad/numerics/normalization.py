"""L2 normalization."""

import numpy as np

EPSILON = 1e-12
"""Added to every squared L2 norm, as in the NetVLAD authors' code. A zero vector stays zero."""


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Returns `vectors` scaled to unit length along the last axis."""
    return vectors / np.sqrt(np.einsum("...d,...d->...", vectors, vectors) + EPSILON)[..., None]
