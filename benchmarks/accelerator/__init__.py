"""What the GPU and TPU benchmarks share."""
