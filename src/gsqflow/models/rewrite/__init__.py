"""Rewriting a model into an equivalent one, as docs/rewriting.md explains."""
