"""Benchmarks: lm-eval's tasks, and a user's own questions."""
