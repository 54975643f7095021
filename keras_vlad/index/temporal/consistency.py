"""Temporal consistency of loop candidates: along a revisit, consecutive keyframes match consecutive ones."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from keras_vlad.index.pair_graph import label_components
from keras_vlad.index.temporal.config import LoopConfig
from keras_vlad.index.temporal.localizer import compute_logit


class KeyframeMatch(NamedTuple):
    """A match between the keyframe indices `query` and `earlier`."""

    query: int
    earlier: int
    confidence: float

    def compute_gain(self, config: LoopConfig) -> float:
        """Returns this match's contribution to the score of its segment."""
        return min(float(compute_logit(self.confidence)) - config.min_logit, config.max_gain)

    def is_between(self, before: KeyframeMatch, after: KeyframeMatch, tolerance: int = 0) -> bool:
        """Returns whether `earlier` is within `tolerance` of the range that `before` and `after` span."""
        first, last = sorted([before.earlier, after.earlier])
        return first - tolerance <= self.earlier <= last + tolerance


def select_consistent_matches(matches: list[KeyframeMatch], config: LoopConfig) -> list[KeyframeMatch]:
    """Returns the best match of each query keyframe, among those in a temporally consistent segment."""
    confident = [match for match in matches if match.compute_gain(config) > 0]
    points = np.reshape([(match.query, match.earlier) for match in confident], (-1, 2))
    edges = KDTree(points).query_pairs(config.max_keyframe_gap, p=np.inf, output_type="ndarray")
    segments, by_query, selected = defaultdict(list), defaultdict(list), []
    for label, match in zip(label_components(edges, len(confident)), confident, strict=True):
        segments[label].append(match)
    for match in matches:
        by_query[match.query].append(match)
    for segment in segments.values():
        # Each keyframe counts once on each side, so that many frames of one position do not accumulate.
        sides = _select_best(segment, "query"), _select_best(segment, "earlier")
        if min(sum(match.compute_gain(config) for match in side) for side in sides) > config.min_segment_gain:
            path = _remove_outliers(*sides, config)
            selected += path
            for before, after in pairwise(path):  # Less confident matches may fill gaps in the path.
                for query in range(before.query + 1, after.query):
                    selected += [match for match in by_query[query] if match.is_between(before, after)]
    return _select_best(selected, "query")


def _remove_outliers(
    path: list[KeyframeMatch], reverse_path: list[KeyframeMatch], config: LoopConfig
) -> list[KeyframeMatch]:
    """Trims `path` to mutual best matches of typical gain at both ends, and drops matches off its line."""
    gains, mutual = [match.compute_gain(config) for match in path], set(reverse_path)
    min_gain = np.quantile(gains, 0.75) / 2
    anchors = [i for i, match in enumerate(path) if match in mutual and gains[i] >= min_gain]
    interior = range(anchors[0] + 1, anchors[-1])
    inliers = [path[i] for i in interior if path[i].is_between(path[i - 1], path[i + 1], tolerance=1)]
    return [path[anchors[0]], *inliers, path[anchors[-1]]]


def _select_best(matches: list[KeyframeMatch], field: str) -> list[KeyframeMatch]:
    """Returns the most confident match for each value of `field`, sorted by that value."""
    best = {getattr(match, field): match for match in sorted(matches, key=lambda match: match.confidence)}
    return [best[keyframe] for keyframe in sorted(best)]
