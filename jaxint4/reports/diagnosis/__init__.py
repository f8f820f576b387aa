"""Which layers quantization hurts most."""
