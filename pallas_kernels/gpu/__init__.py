"""Kernels for NVIDIA GPUs, on Pallas Mosaic GPU."""
