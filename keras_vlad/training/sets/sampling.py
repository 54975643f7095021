"""Samples training sets of face images, or of vectors from the user's embedder."""

from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from keras_vlad.data import Identities, Templates
from keras_vlad.models import SetNetwork
from keras_vlad.models.onnx_faces import OnnxFaceNetwork
from keras_vlad.numerics.member_weights import compute_member_weights
from keras_vlad.numerics.normalization import l2_normalize
from keras_vlad.training.augmentation import augment_face, degrade_face
from keras_vlad.training.backends.base import Subnetwork, TrainingBackend
from keras_vlad.training.cache import FeatureCache
from keras_vlad.training.features import BATCH_SIZE, FeatureLoader
from keras_vlad.training.splits import sum_by_identity

GHOST_FRACTION = 0.15  # The lowest-quality fraction of the vectors initializes the ghost clusters.


class SetSampler:
    """Samples sets of members of one identity."""

    def __init__(self, people: Identities) -> None:
        self.people = people
        tracks = np.arange(len(people)) if people.tracks is None else people.tracks
        self._order = np.argsort(people.labels, kind="stable")
        weights = 1 / np.bincount(tracks)[tracks]  # A video is as likely as one still image.
        self._cumulative_weights = weights[self._order].cumsum()
        self._label_bounds = np.r_[0, np.bincount(people.labels, weights).cumsum()]

    def sample_sets(self, anchors: np.ndarray, set_size: int, rng: np.random.Generator) -> np.ndarray:
        """Returns `(anchors, set_size)` indices: each anchor, then random members of its identity."""
        labels = self.people.labels[anchors, None]
        low, high = self._label_bounds[labels] + 1e-6, self._label_bounds[labels + 1] - 1e-6
        points = rng.uniform(low, high, (len(anchors), set_size - 1))
        return np.c_[anchors, self._order[np.searchsorted(self._cumulative_weights, points)]]


class FaceSampler(SetSampler):
    """Samples face images. An item is `(index, augmentation seed, is_degraded)`."""

    def __init__(
        self, model: SetNetwork, people: Identities, cache_gb: float, backend: TrainingBackend
    ) -> None:
        super().__init__(people)
        assert model.resize_rule is not None
        network = Subnetwork(lambda faces: model.trunk(ops.cast(faces, "float32")), [model.trunk])
        is_onnx = isinstance(model, OnnxFaceNetwork)
        self._embed = model.trunk.embedder if is_onnx else backend.compile_forward(network)
        self._rule, self._cache = model.resize_rule, FeatureCache(cache_gb * 1e9)
        self._image_loader = FeatureLoader(list(people.members), self._rule, np.asarray, self._cache)
        self._vector_loader = FeatureLoader(list(people.members), self._rule, self._embed, self._cache)
        self._val_loader: FeatureLoader | None = None

    def load_augmented_faces(self, items: np.ndarray) -> np.ndarray:
        """Returns the augmented and optionally degraded image of each item."""
        faces = []
        for face, item in zip(self._image_loader.load_features(items[:, 0]), items, strict=True):
            _, seed, is_degraded = item
            augmented = augment_face(face, seed)
            faces.append(degrade_face(augmented, seed + 1) if is_degraded else augmented)
        return np.stack(faces)

    def load_clean_vectors(self, indices: np.ndarray) -> np.ndarray:
        """Returns the vectors of unmodified faces. They are cached, so the backbone must be final."""
        return self._vector_loader.load_features(indices)

    def load_vectors(self, items: np.ndarray) -> np.ndarray:
        """Returns the vector of each item. Only degraded faces are embedded again."""
        vectors, degraded = self.load_clean_vectors(items[:, 0]), np.flatnonzero(items[:, 2])
        for start in range(0, len(degraded), BATCH_SIZE):
            offsets = degraded[start : start + BATCH_SIZE]
            vectors[offsets] = self._embed(self.load_augmented_faces(items[offsets]))
        return vectors

    def sample_by_quality(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `count` vectors of clean faces, and as many of degraded faces."""
        indices = rng.permutation(len(self.people))[:count]
        degraded_items = np.c_[indices, rng.integers(2**31, size=len(indices)), np.ones_like(indices)]
        return self.load_clean_vectors(indices), self.load_vectors(degraded_items)

    def embed_templates(self, templates: Templates) -> list[np.ndarray]:
        """Returns the member vectors of each validation set, with the current backbone weights."""
        images = [image for members in templates.sets for image in members]
        self._val_loader = self._val_loader or FeatureLoader(images, self._rule, np.asarray, self._cache)
        vectors = self._val_loader.map_features(self._embed, np.arange(len(images)), "Validating")
        return np.split(vectors, np.cumsum([len(members) for members in templates.sets])[:-1])


class VectorSampler(SetSampler):
    """Samples vectors. They cannot be degraded, so the data must include low-quality ones."""

    def load_clean_vectors(self, indices: np.ndarray) -> np.ndarray:
        """Returns the vectors at `indices`."""
        return np.asarray(self.people.members)[indices]

    def load_vectors(self, items: np.ndarray) -> np.ndarray:
        """Returns the vector of each item."""
        return self.load_clean_vectors(items[:, 0])

    def sample_by_quality(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns up to `count` vectors each from the best half and from the worst `GHOST_FRACTION`."""
        quality, vectors = estimate_quality(self.people), np.asarray(self.people.members)
        order = np.lexsort((rng.random(len(quality)), quality))
        worst, best = order[: max(1, int(GHOST_FRACTION * len(order)))], order[len(order) // 2 :]
        return vectors[rng.permutation(best)[:count]], vectors[rng.permutation(worst)[:count]]

    def embed_templates(self, templates: Templates) -> list[np.ndarray]:
        """Returns the member vectors of each validation set."""
        return [np.asarray(members) for members in templates.sets]


def estimate_quality(people: Identities) -> np.ndarray:
    """Returns `people.quality`, or else each vector's mean similarity to its identity minus that to all."""
    if people.quality is not None:
        return people.quality
    vectors, labels = l2_normalize(np.asarray(people.members)), people.labels
    other_counts = np.bincount(labels)[labels] - 1
    other_means = (sum_by_identity(people, vectors)[labels] - vectors) / np.maximum(other_counts, 1)[:, None]
    quality = np.einsum("nd,nd->n", vectors, other_means - vectors.mean(axis=0))
    return np.where(other_counts == 0, np.median(quality), quality)


def pool_padded_sets(pool: Callable, sets: Sequence[np.ndarray], tracks: Sequence | None) -> np.ndarray:
    """Returns `pool(vectors, weights)` for each set. Sets are padded and batched by powers of two."""
    padded_sizes = 2 ** np.ceil(np.log2([len(members) for members in sets])).astype(int)
    dim = sets[0].shape[-1]
    descriptors = np.empty((len(sets), dim), np.float32)
    for size in np.unique(padded_sizes):
        bucket = np.flatnonzero(padded_sizes == size)
        for indices in np.array_split(bucket, min(len(bucket), 1 + len(bucket) * size // 2**14)):
            vectors = np.zeros((len(indices), size, dim), np.float32)
            weights = np.zeros((len(indices), size), np.float32)
            for i, index in enumerate(indices.tolist()):
                count = len(sets[index])
                vectors[i, :count] = sets[index]
                weights[i, :count] = compute_member_weights(count, None if tracks is None else tracks[index])
            descriptors[indices] = ops.convert_to_numpy(pool(vectors, weights))
    return descriptors
