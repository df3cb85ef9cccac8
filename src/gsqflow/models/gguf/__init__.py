"""Reading a GGUF file as a model's weights."""
