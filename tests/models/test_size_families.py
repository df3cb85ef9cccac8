"""The plan's sizes against the converter's files, and against llama-server's report of memory."""

import pytest
from fit_memory import reported_memory
from support.llama_cpp import call
from support.sizes import UNTRAINED, assert_the_range_is_true, exported_bytes, resize
from support.tiny import rewrite
from test_gguf_families import CHANGES, through_converter

from gsqflow.planning.resolve.engine_memory import engine_memory

pytestmark = pytest.mark.long
FAMILIES = (
    *("qwen3_moe", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "deepseek_v3"),
    *("gpt_oss", "llama4", "nemotron_h", "gpt2", "granitemoe"),
)
# Families whose matrices planning knows only from the weight files.
UNLISTED = {
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 8,
    },
    "qwen2": {"tie_word_embeddings": True},
}
TINY_MARGIN = 4 * 10**6  # for the gaps in the compute buffer, which at 1000 tokens is itself 4 MB
ROUNDING = 2**20 // 100  # of the report's figures


def with_spare_head(tensors):
    """Some checkpoints store a tied head too, and the converter keeps it."""
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


@pytest.mark.parametrize("family", [*FAMILIES, *UNLISTED])
def test_the_range_is_true_and_a_fitted_file_takes_its_memory(family, tmp_path, monkeypatch):
    call("llama-server", "--version")
    if family in UNLISTED:
        monkeypatch.setitem(CHANGES, family, UNLISTED[family])
    project = through_converter(tmp_path, family, **UNTRAINED, export="gguf")
    if family == "qwen2":
        rewrite(tmp_path / "model", with_spare_head)
    assert_the_range_is_true(project, slack=12_000)
    for context in (1000, 65_536):
        resize(project, fit={"memory": 10**9, "context": context})
        spec = project.survey().plan.spec
        sizes = spec.size_range
        memory = 10**9 - spec.config.target_bytes + (sizes.least_bytes + sizes.greatest_bytes) // 2
        resize(project, fit={"memory": memory, "context": context})
        exported_bytes(project)
        reported = reported_memory(project.output / "export/model.gguf", context)
        cache = engine_memory(spec.model.shape, spec.model.folder, context).cache
        assert reported["KV"] + reported["RS"] == pytest.approx(cache, abs=2 * ROUNDING)
        assert 0 <= memory - sum(reported.values()) <= max(0.1 * memory, TINY_MARGIN)
