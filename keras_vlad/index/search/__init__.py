"""Nearest-neighbor search, and the retrieve-verify-decide pipeline."""
