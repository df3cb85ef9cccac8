"""Rewritten models through llama.cpp's converter, and then in llama.cpp."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader
from support import converter
from support.families import edit_config, stock_load, to_mxfp4
from support.llama_cpp import VOCABULARY, byte_level, log_chances
from support.odd_models import ODD_MODELS, make_odd_model, rewritten
from support.tiny import make_text, rewrite

from gsqflow.gguf.converting import become_converter
from gsqflow.jobs.protocol import fork
from gsqflow.models.shape import read_model_config

pytestmark = pytest.mark.long


def converted(folder):
    """Give the model a tokenizer that llama.cpp takes, and return the file of its rewrite."""
    converter.require()
    tokenizer = byte_level("gpt-2")
    if "gemma" in read_model_config(folder)["model_type"]:  # whose embedding it would cut
        tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), VOCABULARY)])
    tokenizer.save_pretrained(folder)
    path, log = folder.with_name("model.gguf"), folder.with_name("log")
    arguments = [str(rewritten(folder)), "--outtype", "f32", "--outfile", str(path)]
    child = fork(partial(become_converter, Path(converter.__file__), arguments, False, log))
    assert os.waitpid(child, 0)[1] == 0, log.read_text()[-3000:]
    return path


@torch.no_grad()
def kl_in_llama_cpp(path, original):
    """Return the median, since a router's near tie may fall either way."""
    (text := path.with_suffix(".txt")).write_text(make_text("evaluation", 100))
    windows, theirs = log_chances(path, text)
    ours = original(input_ids=windows).logits[:, 32:-1].log_softmax(-1)
    return float((ours.exp() * (ours - theirs)).sum(-1).median())


@pytest.mark.parametrize("name", ODD_MODELS)
def test_llama_cpp_gives_the_originals_logits(tmp_path, name):
    original = make_odd_model(folder := tmp_path / "model", name)
    path = converted(folder)
    assert kl_in_llama_cpp(path, original) < 2e-4  # of which bfloat16's rounding is 1e-5 to 6e-5

    widths = ODD_MODELS[name][2].split()
    padded = ("ffn_down",) * bool(widths) + ("token_embd", "attn_q.", "ffn_up") * (
        "hidden" in widths
    )
    for tensor in GGUFReader(path).tensors:
        is_latent = "latent" in name and "ffn_up_exps" in tensor.name
        if tensor.name.endswith(".weight") and any(part in tensor.name for part in padded):
            assert tensor.shape[0] % 256 == 0 or is_latent, tensor.name


def test_llama_cpp_runs_padded_experts_in_mxfp4(tmp_path):
    make_odd_model(folder := tmp_path / "model", "gpt_oss")
    dense = to_mxfp4(folder)
    path = converted(folder)
    stacks = [each for each in GGUFReader(path).tensors if each.name.endswith("_exps.weight")]
    assert {(each.tensor_type.name, *each.shape[:2]) for each in stacks} == {("MXFP4", 256, 256)}

    def to_dense(tensors):
        for key, weights in dense.items():
            del tensors[f"{key}_blocks"], tensors[f"{key}_scales"]
            tensors[key] = weights

    rewrite(folder, to_dense)
    edit_config(folder, lambda values: values.pop("quantization_config"))
    # llama.cpp rounds the inputs of such experts to 8 bits.
    assert kl_in_llama_cpp(path, stock_load(folder)) < 4e-4
