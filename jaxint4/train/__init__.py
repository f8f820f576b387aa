"""Training adapters on a frozen base."""
