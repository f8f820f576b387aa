"""The matrix product and attention, and the kernels behind them."""
