"""`QuantizedArray` and `LoraArray`, which take the place of a float weight in a tree."""
