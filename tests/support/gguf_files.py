"""A run's GGUF file, as the gguf library reads it and as llama.cpp runs it."""

import gguf
import pytest
import torch

from support import llama_cpp
from support.direct import Direct
from support.families import stock_load
from support.tiny import make_text

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 16)
# llama.cpp rounds activations to 8 bits. Another row order or rotation gives over 0.1.
MOST_KL = 0.005


def around(folder, **changes):
    (folder / "scored.txt").write_text(make_text("scored", 200))
    quick = {"data": {"sequences": 8}, "hessian": {"sequential": False}, "eval": {"windows": 2}}
    return Direct.around(folder, **quick | changes)


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(path):
    matrices = (each for each in tensors_of(path).values() if len(each.shape) == 2)
    return {each.name.removesuffix(".weight"): each.tensor_type.name.lower() for each in matrices}


def divergence(expected, actual):
    """The mean KL, given log-chances."""
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


@torch.no_grad()
def model_from(path, source):
    """Put a file's tensors into the source model, with the library's code and none of ours."""
    model, tensors = stock_load(source), tensors_of(path)
    for name, parameter in model.named_parameters():
        tensor = tensors[NAMES.get_name(name, (".weight", ".bias"))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if model.config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.view(-1, 16, 2, *values.shape[1:]).transpose(1, 2)
        parameter.copy_(values.reshape(parameter.shape))
    return model


@torch.no_grad()
def file_kl(path, source, windows):
    models = stock_load(source), model_from(path, source)
    return divergence(*(model(windows.long()).logits.log_softmax(-1) for model in models))


@torch.no_grad()
def assert_it_holds_and_runs_our_weights(project, run):
    """Return the model that the file holds, and a function that gives llama.cpp's KL from it."""
    path = project.output / "model.gguf"
    model = model_from(path, project.folder / "model")
    for layer in run.layers()["layer"]:
        ours = run.block(layer, "distill" if run.config.distill.steps else "pack")
        for name, expected in ours.parameters().items():
            assert torch.equal(model.model.layers[layer].get_parameter(name), expected)
    windows = run.tokens("evaluation").long()
    assert run.metrics["perplexity"] == pytest.approx(
        float(model(windows, labels=windows).loss.exp()), rel=1e-4
    )

    windows, actual = llama_cpp.log_chances(path, project.folder / "scored.txt")

    @torch.no_grad()
    def disagreement():
        return abs(divergence(model(windows).logits.log_softmax(-1)[:, 32:-1], actual))

    assert disagreement() < MOST_KL
    return model, disagreement
