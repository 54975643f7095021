"""Errors, logging, downloads, input limits and atomic writes, used by every other package."""
