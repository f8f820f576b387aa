"""The fused product for TPUs, in Pallas."""
