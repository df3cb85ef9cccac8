"""The choice of bits for each group of linears within a budget."""
