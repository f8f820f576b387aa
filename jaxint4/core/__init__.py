"""Quantized values: formats, their arithmetic and their packing."""
