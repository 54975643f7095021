"""Specifications of backbones, heads, presets and recipes. Importing them does not import Keras."""
