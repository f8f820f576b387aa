"""The values that stand where a weight stood."""
