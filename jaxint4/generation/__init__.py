"""Generating text: reading prompts, decoding and sampling."""
