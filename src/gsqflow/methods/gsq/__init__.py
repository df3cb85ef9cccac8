"""GSQ: training codes and scales through a Gumbel-Softmax relaxation.

Start with reference.py, which is the whole step in plain autograd. layer.py and trainer.py train
a block with trained_linear.py, the quick version of that step, whose gradients are written
by hand: in sampler.py, pair.py and listed.py for PyTorch, and in the kernels for Triton.
"""
