"""Merging adapters into a quantized base."""
