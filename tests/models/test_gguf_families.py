"""Every family through llama.cpp's converter and our pipeline, and then in llama.cpp."""

from functools import partial

import pytest
import torch
import yaml
from gguf import GGUFReader
from support import converter
from support.direct import Direct
from support.families import FAMILIES, make_family, stock_load
from support.llama_cpp import VOCABULARY, byte_level, log_chances
from support.needs import lacking
from support.project import NO_QUANT
from support.tiny import make_model

pytestmark = pytest.mark.long

# A block of 32 has to fit each row, and each head that the converter moves.
HEADS = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
CHANGES = {
    "qwen3": {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
    "qwen3_moe": {
        "norm_topk_prob": True
    },  # as in all real ones, and llama.cpp takes it for granted
    "qwen3_5": HEADS,
    "qwen3_5_moe": HEADS,
    "gemma4": {"vocab_size_per_layer_input": VOCABULARY},
}


def through_converter(folder, family, **config):
    if not converter.SCRIPT.exists():
        lacking("llama.cpp's converter isn't there: run `make converter`")
    make = make_family if family in FAMILIES else partial(make_model, layers=2)
    make(folder / "model", family, vocab_size=VOCABULARY, **CHANGES.get(family, {}))
    byte_level("gpt-2").save_pretrained(folder / "model")
    own = {"gguf": {"converter": converter.__file__}, "export": ["gguf", "dense"]}
    return Direct.around(folder, **NO_QUANT | own | config)


def distances(project):
    """Return the KL of llama.cpp's logits from those of the dense export, and of the original."""
    windows, theirs = log_chances(project.output / "model.gguf", project.folder / "evaluation.txt")
    found = []
    for folder in (project.output / "model-dense", project.folder / "model"):
        with torch.no_grad():
            ours = stock_load(folder)(input_ids=windows).logits[:, 32:-1].log_softmax(-1)
        found.append(float((ours.exp() * (ours - theirs)).sum(-1).median()))
    return found


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2", "mistral"])
def test_llama_cpp_computes_what_was_trained(tmp_path, family):
    quant = NO_QUANT["quant"] | {"format": "q4_0"}
    project = through_converter(tmp_path, family, quant=quant, head="q5_0")
    metrics = project.finish().metrics
    from_ours, from_original = distances(project)
    print("DIST", family, from_ours, from_original, metrics["llama_cpp"])
    assert from_ours < from_original / 10
    assert metrics["llama_cpp"]["problem"] is None
    # Only what the file holds in 16 bits differs, by that rounding.
    assert metrics["kl"] == pytest.approx(metrics["exports"]["dense"]["kl"], rel=0.1)

    base, ours = (GGUFReader(project.output / n) for n in ("convert/base.gguf", "model.gguf"))
    assert [each.name for each in ours.tensors] == [each.name for each in base.tensors]
    differing = {
        k for k, each in base.fields.items() if each.contents() != ours.fields[k].contents()
    }
    assert differing == {"general.file_type"}


@pytest.mark.parametrize("family", ["granitemoe", "gpt_neox", "qwen3_5_moe", "deepseek_v3"])
def test_a_target_size_is_met_with_the_bytes_that_were_planned(tmp_path, family):
    project = through_converter(tmp_path, family, target_size="10MB")
    largest = project.finish(until="allocate").job_record(project.survey().plan.jobs["allocate"])
    target = int(0.8 * largest.metrics["model_bytes"])
    project.configure(
        **yaml.safe_load(project.config.read_text()) | NO_QUANT | {"target_size": target}
    )
    run = project.finish()
    planned = run.job_record(project.survey().plan.jobs["allocate"]).metrics["model_bytes"]
    assert 0.97 * target < (project.output / "model.gguf").stat().st_size == planned <= target
    assert not {"convert", "match", "measure"} & project.computed
    from_ours, from_original = distances(project)
    assert from_ours < from_original / 4
