"""The choice of bits or types within a budget, from estimates of what each adds to the KL."""
