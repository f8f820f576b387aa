"""Choosing codes and scales from what a model does on text."""
