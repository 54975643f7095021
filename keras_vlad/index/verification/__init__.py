"""Geometric verification of candidates with local features."""
