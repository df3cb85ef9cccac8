"""A model that bfloat16 spoils, as it does pythia-160m."""

from support.tiny import make_model, rewrite


def make_spoilt_model(folder, bias=300):
    """A large bias on the keys changes no softmax, and leaves bfloat16 no digits for the rest."""
    make_model(folder, "gpt2", layers=1)
    rewrite(folder, lambda t: t["transformer.h.0.attn.c_attn.bias"][64:128].add_(bias))
