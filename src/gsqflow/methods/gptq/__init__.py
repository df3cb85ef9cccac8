"""GPTQ, which finds the initial codes and scales.

inverse_hessian.py and solver.py hold the algorithm. layer.py, experts.py and tables.py apply it.
"""
