"""Running a model so as to see each linear layer's inputs and gradients."""
