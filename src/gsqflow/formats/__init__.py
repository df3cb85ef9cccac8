"""How a matrix is stored in few bits. `table`, `widths` and `ranks` are free of torch."""
