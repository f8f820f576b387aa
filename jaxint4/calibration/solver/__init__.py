"""Choosing the codes and scales of one matrix, given what it saw."""
