"""Recall, average precision, verification and identification metrics, computed on NumPy arrays."""
