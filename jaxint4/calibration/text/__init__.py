"""The text that a language model is calibrated on."""
