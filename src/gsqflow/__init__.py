"""Gumbel-Softmax Quantization of language models as a pipeline of files."""
