"""Distillation of the whole quantized model from the original."""
