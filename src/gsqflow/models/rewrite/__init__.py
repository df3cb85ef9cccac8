"""Rewriting a model into an equivalent one that quantizes better. docs/rewriting.md explains it."""
