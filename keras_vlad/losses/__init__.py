"""Losses for any Keras model that outputs descriptors or per-identity scores."""

from keras_vlad.losses.classification import CosineMarginLoss, OneVersusAllLoss
from keras_vlad.losses.pairs import ContrastiveLoss, MultiSimilarityLoss, RankingLoss

__all__ = ["ContrastiveLoss", "CosineMarginLoss", "MultiSimilarityLoss", "OneVersusAllLoss", "RankingLoss"]
