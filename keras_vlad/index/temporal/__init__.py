"""Localization of sequences, and loop closure."""
