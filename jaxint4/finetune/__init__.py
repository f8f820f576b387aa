"""Training adapters on a frozen base, and merging them back into 4 bits."""
