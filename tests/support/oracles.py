"""What stock transformers makes of an export, with none of our code."""

import re

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

CODES = {
    1: [-1, 1],
    "ternary": [-1, 0, 1],
    2: [-2, -1, 0, 1],
    3: [*range(-4, 4)],
    4: [*range(-8, 8)],
}


def nearest(values, bits):
    codes = torch.tensor(CODES[bits], dtype=values.dtype)
    return codes[(values.unsqueeze(-1) - codes).abs().argmin(-1)]


@torch.no_grad()
def stock_scores(export, source, windows, with_spread=False):
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(windows, labels=windows)
        for folder in (export, source)
    )
    actual, expected = (torch.distributions.Categorical(logits=x.logits) for x in (ours, theirs))
    kls = torch.distributions.kl_divergence(expected, actual)

    def error(values):
        return float(values.mean(1).std()) / len(values) ** 0.5

    def perplexity_error(output):
        losses = cross_entropy(output.logits[:, :-1].mT, windows[:, 1:], reduction="none")
        return float(output.loss.exp()) * error(losses)

    spread = {
        "kl_stderr": error(kls),
        "perplexity_stderr": perplexity_error(ours),
        "base_perplexity_stderr": perplexity_error(theirs),
        "top1_agreement_stderr": error((actual.mode == expected.mode).float()),
        "kl_p99": float(kls.quantile(0.99)),
        "kl_p999": float(kls.quantile(0.999)),
        "tokens": kls.numel(),
    }
    return (spread if with_spread else {}) | {
        "perplexity": float(ours.loss.exp()),
        "base_perplexity": float(theirs.loss.exp()),
        "kl": float(kls.mean()),
        "top1_agreement": float((actual.mode == expected.mode).float().mean()),
    }


def dense_weight(weight):
    """Each code times its group's scale, in plain terms."""
    group = weight.codes.shape[1] // weight.scales.shape[1]
    return weight.codes.float() * weight.scales.float().repeat_interleave(group, dim=1)


def expert_matrices(experts, number):
    """Return views of one expert's matrices as `[outputs, inputs]`."""
    kind, down = type(experts).__name__, experts.down_proj[number]
    if kind == "NemotronHExperts":
        return {"up": experts.up_proj[number], "down": down}
    both = experts.gate_up_proj[number]
    if kind == "GptOssExperts":
        return {"gate": both[:, ::2].T, "up": both[:, 1::2].T, "down": down.T}
    if kind == "Llama4TextExperts":
        both, down = both.T, down.T
    return dict(zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True))


@torch.no_grad()
def with_packed_layers(model, run):
    """Put a run's packed layers into a transformers model, with none of our export code."""
    decoder = model.get_decoder()
    decoder = getattr(decoder, "model", decoder)  # Llama 4's comes with its head
    blocks = decoder.h if hasattr(decoder, "h") else decoder.layers
    for layer in run.layers()["layer"]:
        block, packed = blocks[layer], run.block(layer)
        for name, norm in packed.norms.items():
            block.get_parameter(name).copy_(norm)
        for name, weight in packed.linears.items():
            if expert := re.fullmatch(r"(.*experts)\.(\d+)\.(gate|up|down)_proj", name):
                place = expert_matrices(block.get_submodule(expert[1]), int(expert[2]))[expert[3]]
            else:
                linear = block.get_submodule(name)
                place = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
            place.copy_(dense_weight(weight))
    return model
