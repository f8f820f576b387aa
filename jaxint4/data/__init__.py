"""From files to rows, messages, tokens, and batches or windows."""
