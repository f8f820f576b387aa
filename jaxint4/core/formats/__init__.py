"""Quantization formats, the pieces that they are made of, and their layout in memory."""
