"""The config against the model: its sources, checks, types and budgets."""
