"""The matrix product, and its kernels for each device."""
