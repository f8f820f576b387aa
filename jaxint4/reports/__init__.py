"""Measurements of a model: its quality, and its size."""
