"""Generating machine code with LLVM, and running it from XLA."""
