"""Perplexity, KL divergence and accuracy."""
