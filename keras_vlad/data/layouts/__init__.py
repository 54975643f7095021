"""Readers for the directory and table layouts of a dataset. Each returns `Item`s."""
