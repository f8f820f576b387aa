"""The GPU tests, tuning and benchmark. `python -m benchmarks.gpu FOLDER` runs them all."""
