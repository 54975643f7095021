"""A discrete Bayes filter for the camera's position among the entries of a map."""

from dataclasses import dataclass, field

import numpy as np

from keras_vlad.index.temporal.config import SequenceConfig
from keras_vlad.index.temporal.map_neighbors import MapNeighbors


@dataclass(frozen=True, eq=False)
class FilterState:
    """A sparse distribution over entries. The remaining probability is that of being off the map."""

    config: SequenceConfig
    entry_ids: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    probabilities: np.ndarray = field(default_factory=lambda: np.empty(0))

    def predict(self, neighbors: MapNeighbors) -> FilterState:
        """Applies the motion model: probability diffuses to all neighbors, for any speed and direction."""
        exists = self.entry_ids < len(neighbors.store.descriptors)  # The map may have shrunk.
        neighbor_ids = neighbors.find_nearest(self.entry_ids[exists], self.config.motion_neighbor_count)
        weights = 1 / (2 + np.arange(neighbor_ids.shape[1]))
        transitions = np.outer(self.probabilities[exists], weights / weights.sum())
        entry_ids, inverse = np.unique(neighbor_ids, return_inverse=True)
        return FilterState(self.config, entry_ids, np.bincount(inverse.ravel(), transitions.ravel()))

    def update(self, entry_ids: np.ndarray, log_ratios: np.ndarray, retrieved_ids: np.ndarray) -> FilterState:
        """Returns the posterior over `entry_ids`, given their log-likelihood ratios against off the map.

        A camera that jumps or enters the map arrives at one of `retrieved_ids`, the descriptor's candidates.
        """
        config, on_map = self.config, self.probabilities.sum()
        predicted = (entry_ids[:, None] == self.entry_ids) @ self.probabilities
        arrival = config.jump_probability * on_map + config.entry_probability * (1 - on_map)
        priors = (1 - config.jump_probability - config.exit_probability) * predicted
        priors += arrival * np.isin(entry_ids, retrieved_ids) / len(retrieved_ids)
        posteriors = priors * np.exp(np.maximum(log_ratios, config.min_log_likelihood))
        off_map = config.exit_probability * on_map + (1 - config.entry_probability) * (1 - on_map)
        unobserved = (on_map - predicted.sum()) * np.exp(config.min_log_likelihood)
        return FilterState(config, entry_ids, posteriors / (posteriors.sum() + off_map + unobserved))

    def compute_confidences(self, neighbors: MapNeighbors) -> np.ndarray:
        """Returns the probability of being near each entry, reduced for all but a cluster's central entry."""
        neighbor_ids = neighbors.find_nearest(self.entry_ids, self.config.place_neighbor_count)
        is_neighbor = neighbor_ids[..., None] == self.entry_ids
        nearby = is_neighbor @ self.probabilities
        centrality = nearby @ 0.7 ** np.ceil(np.arange(nearby.shape[1]) / 2)
        max_centrality = (is_neighbor.any(axis=1) * centrality).max(axis=1).clip(1e-30)
        return nearby.sum(axis=1) * centrality / max_centrality
