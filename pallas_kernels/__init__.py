"""Fused kernels in Pallas. Plain arrays go in and out; nothing here imports jaxint4."""
