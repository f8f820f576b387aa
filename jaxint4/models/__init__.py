"""One decoder for every family, with its cache, tokenizer and generation."""
