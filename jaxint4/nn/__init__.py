"""Flax layers with quantized weights."""
