"""Conversations that a model writes through its own chat template."""
