"""GPTQ, which finds the initial codes and scales.

inverse_hessian.py and solver.py hold the algorithm. layer.py and experts.py apply it.
"""
