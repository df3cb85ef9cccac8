"""The stages, the graph of their jobs, keys and estimates. Free of torch."""
