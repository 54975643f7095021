"""Mines potential positives and hard negatives, and builds batches from them."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

from keras_vlad.core.errors import InputError
from keras_vlad.data import Places
from keras_vlad.specs.recipes import PlaceRecipe
from keras_vlad.training.stage import BatchPlan

RANDOM_NEGATIVES = 1000
CACHED_NEGATIVES = 10
IMAGES_PER_PLACE = 4

SimilarityFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps query and candidate indices to their `(queries, candidates)` cosine similarities."""


class TupleMiner:
    """Finds positives and negatives for each query of `places`, without an all-pairs matrix.

    Attributes:
        trusts_headings: Whether headings guarantee that a potential positive shows the query's place.
        radius: Maximum distance of a potential positive, in meters.
        queries: Indices of the queries that have a potential positive.
        positives: For each of `queries`, the indices of its potential positives.
        hard_negatives: For each of `queries`, the hardest negatives of its last mining round, or -1.
    """

    def __init__(self, places: Places, recipe: PlaceRecipe) -> None:
        self.places, self.recipe = places, recipe
        database, queries = places.database, places.queries
        has_headings = places.kind == "metres" and bool(np.isnan(places.headings).mean() < 0.1)
        self.trusts_headings = recipe.trust_headings and recipe.max_turn <= 90 and has_headings
        self.radius = recipe.get_positive_radius(trusts_headings=self.trusts_headings)
        self.tree = KDTree(places.positions[database])
        positives = []
        for query in queries:
            neighbors = database[self.tree.query_ball_point(places.positions[query], self.radius)]
            positives.append(np.sort(neighbors[self.compute_relations(np.array([query]), neighbors)[0] > 0]))
        usable = np.flatnonzero([len(indices) for indices in positives])
        self.queries, self.positives = queries[usable], [positives[i] for i in usable]
        self.hard_negatives = np.full((len(usable), max(CACHED_NEGATIVES, recipe.negatives)), -1)

    def compute_relations(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns a matrix over image pairs: 1 for a potential positive, -1 for a negative, else 0."""
        places, recipe = self.places, self.recipe
        meters = np.linalg.norm(places.positions[rows, None] - places.positions[columns], axis=-1)
        angles = np.abs((places.headings[rows, None] - places.headings[columns] + 180) % 360 - 180)
        positive = (meters <= self.radius) & (rows[:, None] != columns) & ~(angles > recipe.max_turn)
        if recipe.min_radius and places.kind == "metres":
            positive &= meters > recipe.min_radius
        if recipe.other_date:  # An unknown date is NaN, which differs from every date.
            positive &= places.dates[rows, None] != places.dates[columns]
        return positive.astype(np.int8) - (meters > recipe.negative_radius)

    def check_queries(self) -> str:
        """Returns a summary of the queries without a positive. Raises if no tuple can be formed."""
        places, negative_radius, total = self.places, self.recipe.negative_radius, len(self.places.queries)
        if not len(self.queries):
            raise InputError(f"None of the {total} queries has a positive: {self._explain_no_positives()}")
        positions = places.positions[self.queries]
        neighbor_counts = self.tree.query_ball_point(positions, negative_radius, return_length=True)
        if (neighbor_counts == len(places.database)).all():
            raise InputError(
                f"No query has a negative: all images are within {negative_radius:g} m of each query. "
                "Add images of other places, or lower `negative_radius`."
            )
        within = f" within {self.radius:g} m" if places.kind == "metres" else ""
        skipped_count = total - len(self.queries)
        return f"{skipped_count} of {total} training queries have no positive{within} and are skipped."

    def _explain_no_positives(self) -> str:
        places, recipe = self.places, self.recipe
        relaxed = recipe.with_overrides(positive_radius=self.radius)
        for name, value, cause in (
            ("other_date", False, "have the query's own date. Set other_date=False (--same-date)"),
            ("max_turn", 180, f"face more than {recipe.max_turn:g} degrees away. Raise `max_turn`"),
            ("min_radius", 0, f"are within {recipe.min_radius:g} m. Lower `min_radius`"),
        ):
            relaxed = relaxed.with_overrides(**{name: value})
            if len(TupleMiner(places, relaxed).queries):
                return f"all nearby images {cause}."
        if places.kind != "metres":
            return "each place has only one image, and training requires two."
        distances, _ = self.tree.query(places.positions[places.queries], k=2)
        nearest = np.where(np.isin(places.queries, places.database), distances[:, 1], distances[:, 0])
        return (
            f"the nearest image is a median of {np.median(nearest):.0f} m away, and `positive_radius` is "
            f"{self.radius:g} m. Add images, check the positions' units, or raise both radii."
        )

    def mine_tuples(
        self, offsets: np.ndarray, score_pairs: SimilarityFunction, margin: float, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Returns `[query, positive, *hard negatives]` for each of `queries[offsets]`.

        Only a bounded sample is scored: the queries' positives, their cached negatives and random images.
        The tuple is empty if no negative violates `margin`.
        """
        database, cached = self.places.database, self.hard_negatives
        sampled = rng.choice(database, min(RANDOM_NEGATIVES, len(database)), replace=False)
        candidates = np.concatenate([sampled, cached[offsets].ravel(), *(self.positives[i] for i in offsets)])
        candidates = np.unique(candidates[candidates >= 0])
        tuples = []
        for i, similarities in zip(offsets, score_pairs(self.queries[offsets], candidates), strict=True):
            distances = 2 - 2 * similarities
            positives = np.searchsorted(candidates, self.positives[i])
            nearest_positive = positives[distances[positives].argmin()]
            positive = rng.choice(positives) if self.trusts_headings else nearest_positive
            negatives = np.flatnonzero(self.compute_relations(self.queries[[i]], candidates)[0] < 0)
            hardest = negatives[np.argsort(distances[negatives], kind="stable")[: cached.shape[1]]]
            cached[i, : len(hardest)] = candidates[hardest]
            violating = hardest[distances[hardest] < distances[positive] + margin][: self.recipe.negatives]
            indices = [self.queries[i], *candidates[[positive, *violating]]] if len(violating) else []
            tuples.append(np.array(indices, int))
        return tuples

    def sample_groups(self, offsets: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Returns `[query, *random positives]` for each of `queries[offsets]`."""
        count = IMAGES_PER_PLACE - 1
        return [np.array([self.queries[i], *rng.permutation(self.positives[i])[:count]]) for i in offsets]

    def build_batch(
        self, tuples: Sequence[np.ndarray], replica_count: int, get_padded_size: Callable[[int], int]
    ) -> BatchPlan:
        """Returns image indices and their relations. A tuple stays on one replica; padding has relation 0."""
        shards = [range(replica, len(tuples), replica_count) for replica in range(replica_count)]
        shard_size = get_padded_size(max(sum(len(tuples[i]) for i in shard) for shard in shards))
        indices = np.full(replica_count * shard_size, tuples[0][0])
        tuple_ids = np.full(len(indices), -1)
        for start, shard in zip(range(0, len(indices), shard_size), shards, strict=True):
            shard_ids = [i for i in shard for _ in tuples[i]]
            tuple_ids[start : start + len(shard_ids)] = shard_ids
            indices[start : start + len(shard_ids)] = [index for i in shard for index in tuples[i]]
        mask = (tuple_ids[:, None] >= 0) & (tuple_ids >= 0)
        if not self.recipe.share_tuples:
            is_query = np.diff(tuple_ids, prepend=-1) != 0
            mask &= is_query[:, None] & (tuple_ids[:, None] == tuple_ids)
        return BatchPlan(indices, (self.compute_relations(indices, indices) * mask).astype(np.float32))
