"""The tunable parameters of sequence localization and loop closure."""

from dataclasses import dataclass

from keras_vlad.index.verification.config import DEFAULT_CONFIG, VerificationConfig


@dataclass(frozen=True, kw_only=True)
class SequenceConfig:
    """Parameters of `Follower`. Distances are cosine distances between descriptors.

    Args:
        retrieved_count, predicted_count: Candidates per frame from the descriptor and from the motion model.
        motion_neighbor_count: The number of nearest entries to which the camera can move in one step.
        place_neighbor_count: The number of nearest entries whose probabilities sum to a confidence.
        jump_probability, exit_probability, entry_probability: Of a jump, and of leaving or entering the map.
        min_log_likelihood: The lower bound per frame, so that a brief occlusion does not lose the position.
        likelihood_scale: The factor from verified logits to log-likelihood ratios.
        median_margin: The logit by which a candidate below the threshold must exceed the median candidate.
        max_threshold_shift: The logit by which such a candidate may be below the threshold.
        keyframe_distance: The minimum distance between keyframes, relative to that from other places.
        cut_distance_ratio: A keyframe distance of this many times the moving average indicates a shot cut.
        cut_discount: The factor on the prior after a shot cut.
        verification: Applies to each frame.
    """

    retrieved_count: int = 20
    predicted_count: int = 6
    motion_neighbor_count: int = 32
    place_neighbor_count: int = 8
    jump_probability: float = 0.2
    exit_probability: float = 0.02
    entry_probability: float = 0.3
    min_log_likelihood: float = -3.0
    likelihood_scale: float = 3.0
    median_margin: float = 0.7
    max_threshold_shift: float = 1.0
    keyframe_distance: float = 0.3
    cut_distance_ratio: float = 1.4
    cut_discount: float = 0.3
    verification: VerificationConfig = DEFAULT_CONFIG


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """Parameters of `find_loops`.

    Args:
        static_fraction: The camera is stationary while more than this fraction of the patches has not moved.
        recent_count: The number of preceding keyframes that are never candidates.
        candidate_count: The number of nearest keyframes that are verified.
        covisible_support: The total support at which two keyframes show the same place.
        max_keyframe_gap: Two matches are in one segment if both their keyframes are at most this far apart.
        min_logit, max_gain: A match's gain is its logit minus `min_logit`, capped at `max_gain`.
        min_segment_gain: The total gain that a segment must exceed. The defaults require three keyframes.
        verification: Applies to each keyframe.
    """

    static_fraction: float = 0.6
    recent_count: int = 10
    candidate_count: int = 20
    covisible_support: float = 700
    max_keyframe_gap: int = 3
    min_logit: float = 1.0
    max_gain: float = 3.0
    min_segment_gain: float = 7.0
    verification: VerificationConfig = DEFAULT_CONFIG
