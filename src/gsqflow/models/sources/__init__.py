"""Where a model's files come from, and reading them."""
