"""Reading and writing checkpoints: one module for each layout."""
