"""The algorithms. They run on tensors and blocks, and know no output folder."""
