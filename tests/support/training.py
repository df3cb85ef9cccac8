"""Projects that train their model first."""

import json
import shutil

import torch
from safetensors.torch import load_file

from support.direct import Direct
from support.project import CHECKOUT, LEFT_OUT

REASONER = CHECKOUT / "config" / "tiny-reasoner"
GRAPHS = {"graphs": {"hops": 3, "chains": 2}, "length": 32, "held_out": 5, "test": 6}
CURRICULUM = {"init": "random", "data": GRAPHS, "steps": 4, "batch": 4, "validation_steps": 2}
CURRICULUM |= {"curriculum": {"stages": 2}}
UNNAMED = {"source": LEFT_OUT, "length": LEFT_OUT}
ON_EXAMPLES = {"data": UNNAMED | {"sequences": 4}, "eval": UNNAMED, "gumbel": {"steps": 0}}


def reasoning_project(folder, dtype="bfloat16", **changes):
    shutil.copytree(REASONER, folder / "model")
    values = json.loads((REASONER / "config.json").read_text())
    (folder / "model/config.json").write_text(json.dumps(values | {"dtype": dtype}))
    return Direct.around(folder, **ON_EXAMPLES | {"train": CURRICULUM} | changes)


def trained_weights(project):
    return load_file(project.output / "trained/model.safetensors")


def thoughts_one_by_one(model, tokens, latent):
    """Return one row's logits, running the whole of it so far for each latent, without a cache."""
    embedded = model.get_input_embeddings()(tokens[None])
    for place in (tokens == latent).nonzero()[:, 0].tolist():
        before = model.model(inputs_embeds=embedded[:, :place], use_cache=False).last_hidden_state
        embedded = torch.cat([embedded[:, :place], before[:, -1:], embedded[:, place + 1 :]], dim=1)
    return model(inputs_embeds=embedded, use_cache=False).logits[0]
