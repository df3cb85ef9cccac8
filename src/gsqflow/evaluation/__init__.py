"""Scores of a model: perplexity, KL, tasks and questions."""
