"""How a matrix is stored in few bits. Only the modules that say so are free of torch."""
