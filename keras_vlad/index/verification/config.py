"""The tunable parameters of verification. None of them affects what an index stores."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class VerificationConfig:
    """Parameters of local feature matching and scoring. Support is defined in `match_features`.

    Args:
        shortlist_size: The number of nearest neighbors that are verified.
        threshold: The confidence above which a verified candidate is a match, in an uncalibrated index.
        neighborhood_radius: The maximum distance, in patches, between matches that support each other.
        inlier_tolerance: The maximum displacement error of a supporting match, in patches.
        competition_temperature: A patch has weight 1/e if another candidate's is this much more similar.
        reference_patch_count: Support is scaled up for a smaller grid, which yields less of it.
        keypoint_support_scale: The factor for keypoints, which must also agree in scale and orientation.
        support_smoothing: Added to both terms of the support ratio, so that low support has little effect.
        default_background_support: The typical support between images of different places.
        max_background_support: The cap on its estimate. Many candidates above it all show the query's place.
        min_background_count: A shorter candidate list is padded with `default_background_support`.
        background_ranks: The zero-based `(start, stop)` ranks that represent images of other places.
        typical_margin, max_margin, margin_weight: Center, cap and weight of the top-1 similarity margin.
        logit_scale: The factor on a candidate's score before the sigmoid.
    """

    shortlist_size: int = 32
    threshold: float = 0.5
    neighborhood_radius: float = 3
    inlier_tolerance: float = 1
    competition_temperature: float = 0.07
    reference_patch_count: int = 300
    keypoint_support_scale: float = 4.0
    support_smoothing: float = 100.0
    default_background_support: float = 170.0
    max_background_support: float = 500.0
    min_background_count: int = 16
    background_ranks: tuple[int, int] = (10, 20)
    typical_margin: float = 0.04
    max_margin: float = 0.12
    margin_weight: float = 3.0
    logit_scale: float = 3.0


DEFAULT_CONFIG = VerificationConfig()
