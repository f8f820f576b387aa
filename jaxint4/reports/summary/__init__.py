"""A model's formats, sizes, kernels and memory budget."""
