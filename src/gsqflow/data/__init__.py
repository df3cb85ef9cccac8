"""Text, token windows and activations."""
