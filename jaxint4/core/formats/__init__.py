"""What a quantized weight is made of, and how it lies in memory."""
