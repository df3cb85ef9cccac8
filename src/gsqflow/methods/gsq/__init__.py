"""GSQ, which trains codes through the Gumbel-Softmax relaxation."""
