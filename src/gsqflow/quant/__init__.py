"""Tensor maths. Knows no paths, no Snakemake and no model family."""
