"""Causal attention, its KV cache, and its kernels for each device."""
