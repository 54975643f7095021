"""Updating an index to match its source directory or table."""
