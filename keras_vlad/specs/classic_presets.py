"""Specifications of the classic models. Importing them does not import OpenCV or scikit-learn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClassicPreset:
    """A pooling method (`"vlad"`, `"bow"` or `"fisher"`), a local feature type and a codebook size."""

    pooling: str
    features: str
    clusters: int
    summary: str
    normalization: str | None = None  # Overrides VLAD's default normalization.


PRESETS = {
    "vlad_sift": ClassicPreset("vlad", "dense", 128, "VLAD on dense RootSIFT"),
    "vlad_sift_keypoints": ClassicPreset("vlad", "rootsift", 64, "VLAD on RootSIFT at keypoints", "power"),
    "vlad_orb": ClassicPreset("vlad", "orb", 64, "VLAD on ORB's bits", "power"),
    "bow_sift": ClassicPreset("bow", "dense", 1024, "Bag of words with tf-idf on dense RootSIFT"),
    "fisher_sift": ClassicPreset("fisher", "dense", 64, "Fisher vector on dense RootSIFT"),
}
