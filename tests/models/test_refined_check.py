"""That refining never undoes a fine-tune, and takes any quantizer's file of the model itself."""

import json
import shutil
from pydoc_data.topics import topics

import pytest
import torch
from support import llama_cpp
from support.gguf_files import around
from support.llama_cpp import make_wide_model
from support.project import NO_QUANT
from support.tiny import rewrite

from gsqflow.errors import GsqflowError

V = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A folder with a model, and with llama-quantize's files of it."""
    folder = tmp_path_factory.mktemp("refined")
    make_wide_model(folder / "model", layers=1)
    project = around(folder, quant={"format": "bf16", "bits": 3})
    project.finish(until="export")
    original = project.output / "export/model.gguf"
    for kind in ("Q8_0", "Q4_K_M", "IQ3_S"):
        llama_cpp.call("llama-quantize", original, folder / f"{kind}.gguf", kind, 1)
    files = folder / "Q8_0.gguf", folder / "twice.gguf"
    llama_cpp.call("llama-quantize", "--allow-requantize", *files, "Q4_0", 1)
    shutil.rmtree(project.output)
    return folder


@pytest.fixture
def folder(quantized, tmp_path):
    return shutil.copytree(quantized, tmp_path / "copy")


def preflight(folder, name):
    around(folder, **NO_QUANT, init={"gguf": f"{name}.gguf"}).finish(until="preflight")


def lora(share):
    def merge(tensors):
        generator, (rows, width) = torch.Generator().manual_seed(0), tensors[V].shape
        change = torch.randn(rows, 4, generator=generator) @ torch.randn(
            4, width, generator=generator
        )
        tensors[V] += share * tensors[V].float().norm() / change.norm() * change

    return merge


def train_a_new_token(tensors):
    tensors["model.embed_tokens.weight"][0] = tensors["model.embed_tokens.weight"][1]


@pytest.mark.parametrize("name", ["Q4_K_M", "IQ3_S", "twice"])
def test_a_file_of_the_model_is_taken(folder, name):
    preflight(folder, name)


@pytest.mark.parametrize(
    ("name", "fine_tune"),
    [
        ("Q4_K_M", lora(0.05)),  # which is less than the type's own error
        ("Q8_0", lora(0.02)),
        ("IQ3_S", lora(0.7)),
        ("Q4_K_M", train_a_new_token),
    ],
)
def test_a_fine_tune_with_the_same_norms_is_refused(folder, name, fine_tune):
    rewrite(folder / "model", fine_tune)
    with pytest.raises(GsqflowError, match="another fine-tune"):
        preflight(folder, name)


def test_a_file_that_beats_rounding_is_taken_though_its_norms_were_trained(folder):
    project = around(folder, quant={"format": "q2_k", "bits": 2}, data={"sequences": 48})
    lines = (json.dumps({"text": each[:400]}) + "\n" for each in topics.values())
    (folder / "calibration.jsonl").write_text("".join(lines))  # English, as real calibration is
    project.finish(until="export")
    shutil.copyfile(project.output / "export/model.gguf", folder / "own.gguf")
    preflight(folder, "own")
