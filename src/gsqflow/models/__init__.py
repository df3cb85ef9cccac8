"""Hugging Face models, one block at a time."""
