"""report.html and the model card, from whatever results there are. Free of torch."""
