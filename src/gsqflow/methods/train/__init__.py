"""Training a model ahead of its quantization: on text, or on examples with latent thoughts."""
