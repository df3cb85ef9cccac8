"""Multi-hop questions about random graphs of made-up words."""

from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np

from gsqflow.config.train import Graphs
from gsqflow.methods.train.examples import Example

ONSETS, ENDINGS = ("bl", "dr", "gr", "kl"), ("arp", "eb", "ilv", "ont", "ux")
WORDS = tuple(map("".join, product(ONSETS, ENDINGS)))


def graph_examples(settings: Graphs, seed: int) -> Iterator[Example]:
    """Yield examples without end, each about a graph of its own.

    A graph's chains are equally long and its facts are shuffled, so only following the
    question's chain tells which end is the answer.
    """
    random = np.random.default_rng(seed)
    while True:
        hops = random.integers(2, settings.hops + 1)
        drawn = random.permutation(len(WORDS))[: settings.chains * (hops + 1)]
        chains = [[WORDS[n] for n in row] for row in drawn.reshape(settings.chains, -1)]
        facts = [f"Every {a} is a {b}." for chain in chains for a, b in pairwise(chain)]
        told = " ".join(facts[n] for n in random.permutation(len(facts)))
        question = f"{told} Every {chains[0][0]} is what, in the end?"
        yield Example(question, tuple(facts[:hops]), chains[0][-1])
