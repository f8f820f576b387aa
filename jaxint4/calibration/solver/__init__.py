"""Choosing the codes and scales of one matrix from the statistics of its inputs."""
