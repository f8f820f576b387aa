"""Functions from one tree of weights to another."""
