"""Calibrating the match threshold for a false-accept rate."""
