"""Training the whole quantized model against the original."""
