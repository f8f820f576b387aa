"""Products with quantized weights, and the kernels behind them."""
