"""Readers for the public benchmarks that have formats of their own."""
