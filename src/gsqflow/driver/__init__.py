"""A whole run under Snakemake: its graph, its progress and its tracking."""
