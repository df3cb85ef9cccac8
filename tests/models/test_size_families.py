"""The plan's sizes against the converter's files, and against llama-server's report of memory."""

import pytest
from fit_memory import reported_memory
from support.llama_cpp import call
from support.sizes import UNTRAINED, assert_the_range_is_true, exported_bytes, resize
from test_gguf_families import through_converter

from gsqflow.planning.resolve.engine_memory import engine_memory

pytestmark = pytest.mark.long
FAMILIES = (
    *("qwen3_moe", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "deepseek_v3"),
    *("gpt_oss", "llama4", "nemotron_h", "gpt2", "granitemoe"),
)
TINY_MARGIN = 4 * 10**6  # for the gaps in the compute buffer, which at 1000 tokens is itself 4 MB
ROUNDING = 2**20 // 100  # of the report's figures


@pytest.mark.parametrize("family", FAMILIES)
def test_the_range_is_true_and_a_fitted_file_takes_its_memory(family, tmp_path):
    call("llama-server", "--version")
    project = through_converter(tmp_path, family, **UNTRAINED, export="gguf")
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
