"""How a matrix is stored in few bits. Only the modules that say so are free of torch.

weight.py has a matrix as codes and scales, base.py the interface of a format, and table.py the list
of GGUF types. grid.py says which codes are allowed, and scaling.py how GGUF's scales are fitted.
"""
