"""The GGUF file: reading it, finding a model's weights in it, and writing it."""
