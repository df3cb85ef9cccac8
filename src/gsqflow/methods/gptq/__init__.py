"""GPTQ, which finds the initial codes and scales."""
