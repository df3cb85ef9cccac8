"""Sizes in the user's terms, the plan's least and greatest size, and `gguf.types`."""

import random
from decimal import Decimal

import pytest
import torch
from fit_memory import reported_memory
from huggingface_hub import constants
from support.families import make_family, stock_load
from support.gguf_files import around, tensors_of, types_of
from support.hub import DATASET, local_hub
from support.llama_cpp import call, make_wide_model
from support.project import NO_QUANT
from support.sizes import UNTRAINED, assert_the_range_is_true, exported_bytes, resize

from gsqflow.commands import plan as plan_command
from gsqflow.config.schema import Config
from gsqflow.config.variants import load_sweep
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import REPACKED
from gsqflow.planning.notices import notices
from gsqflow.planning.resolve import engine_memory
from gsqflow.store.output import survey_all


def sized(folder, **changes):
    return around(folder, **NO_QUANT | UNTRAINED | changes)


def exported_types(project):
    exported_bytes(project)
    return types_of(project.output / "export/model.gguf")


def test_any_bits_per_weight_are_spelled_in_one_way():
    draw = random.Random(0)
    for _ in range(100):
        bits = Decimal(draw.randrange(1, 16_000)) / 1000
        text = f"{bits:.{draw.randint(3, 6)}f}{draw.choice(['bpw', ' bpw', 'BPW'])}"
        assert Config(model="m", target_size=text).output_folder.name == f"m-{bits}bpw"


@pytest.mark.parametrize("text", ["0bpw", "bpw", "3,2bpw", "-3bpw", "3.2 bits", "1e9bpw"])
def test_what_is_no_number_of_bits_is_refused(text, tmp_path):
    (tmp_path / "c.yaml").write_text(f"model: m\ntarget_size: {text}")
    with pytest.raises(GsqflowError, match=r"target_size: expected a size .* 3\.2bpw"):
        load_sweep([tmp_path / "c.yaml"])


@pytest.mark.parametrize("tied", [False, True])
def test_bits_per_weight_count_each_parameter_of_the_model_once(tied, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_wide_model(tmp_path / "model", tie_word_embeddings=tied)
    weights = stock_load(tmp_path / "model").num_parameters()
    project = sized(tmp_path, target_size=["3.2bpw", "4.50bpw", "1MB"], output=None)
    works = survey_all(load_sweep([project.config]))
    assert {name: work.plan.config.target_bytes for name, work in works.items()} == {
        "3.2bpw": weights * 32 // 80,
        "4.5bpw": weights * 45 // 80,
        "1MB": 10**6,
    }
    assert len({work.plan.jobs["measure"].key for work in works.values()}) == 1
    resize(project, target_size="3.2bpw")
    assert project.survey().plan.config.output_folder.name == "model-3.2bpw"


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ({"splitter": "sentencepiece", "intermediate_size": 96}, {"head": "q5_k"}),
        (
            {"family": "qwen3", "tie_word_embeddings": True, "dtype": torch.float32},
            {
                "exclude": "k_proj",
                "formats": {0: {"mlp.up_proj": "f16", "mlp.gate_proj": "q4_1"}},
            },
        ),
    ],
)
def test_the_range_of_our_own_file_is_true(model, config, tmp_path):
    make_wide_model(tmp_path / "model", layers=1, **model)
    assert_the_range_is_true(sized(tmp_path, **config), slack=5000)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_moe",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("llama", "gemma4", "qwen3_5", "deepseek_v3", "gpt_oss", "gpt2")
        ),
    ],
)
def test_the_range_of_an_hf_export_is_true(family, tmp_path):
    make_family(tmp_path / "model", family)
    project = around(
        tmp_path, **UNTRAINED, quant=NO_QUANT["quant"] | {"group_size": 32}, export="hf"
    )
    resize(project, target_size="1GB")
    # `allocate` itself allows that much for the files' headers.
    header = project.survey().plan.spec.size_range.least["header"]
    assert_the_range_is_true(project, slack=header)


def test_the_least_size_is_exported_and_a_byte_less_is_refused_with_the_reason(tmp_path, capsys):
    make_wide_model(tmp_path / "model", layers=1, intermediate_size=96)
    project = sized(tmp_path, target_size="1GB")
    plan = plan_command.gather(project.survey())
    plan_command.show(plan)
    least, printed = plan["size_range"]["least_bytes"], capsys.readouterr().out
    assert f"({least:,} bytes" in printed and "more than the greatest export needs" in printed
    resize(project, target_size=least - 1)
    with pytest.raises(
        GsqflowError, match=r"of IQ1_S, .* of IQ4_NL in rows that aren't whole 256s"
    ):
        project.survey()
    resize(project, target_size=least)
    assert 0.97 * least < exported_bytes(project) <= least

    # A later gsqflow may count higher, which must not stop this output.
    (tmp_path / "model/README.md").write_text("---\n" + "- a tag\n" * 50 + "---\n")
    assert project.survey().plan.spec.size_range.least_bytes > least


def test_a_hub_models_range_is_known_without_its_weights(tmp_path, monkeypatch):
    make_wide_model(tmp_path / "model", layers=1, attention_bias=True)
    local = sized(tmp_path, target_size="4bpw").survey().plan.spec
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    with local_hub(files) as environment:
        address = environment["HF_ENDPOINT"]
        monkeypatch.setenv("no_proxy", environment["no_proxy"])
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        changes = {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "cache")}
        changes |= {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in changes.items():
            monkeypatch.setattr(constants, name, value)
        remote = sized(tmp_path, target_size="4bpw", model=DATASET).survey().plan.spec
    assert not list(remote.model.folder.glob("*.safetensors"))
    assert remote.size_range == local.size_range and remote.size_range.is_listed

    for name in files.keys() - {"config.json"}:
        (tmp_path / "model" / name).unlink()
    guessed = sized(tmp_path, target_size="8bpw").survey().plan.spec.size_range
    assert not guessed.is_listed
    assert 1 < guessed.least_bytes / local.size_range.least_bytes < 1.25


def test_gguf_types_limit_the_choice_and_reuse_the_measurement(tmp_path):
    make_wide_model(tmp_path / "model", layers=1, intermediate_size=96)
    project = sized(tmp_path, target_size="4.1bpw")
    free = project.survey().plan.spec.size_range
    project.finish("allocate")

    resize(project, target_size="4.1bpw", gguf={"types": ["Q4_K", "q2_k", "q3_k"]})
    plan = project.survey().plan
    limited = plan.spec.size_range
    assert free.least_bytes < limited.least_bytes < limited.greatest_bytes < free.greatest_bytes
    assert any("stored as IQ4_NL or Q4_0" in notice for notice in notices(plan))
    types = exported_types(project)
    assert "measure" not in project.computed
    narrow = {types.pop("blk.0.ffn_down"), types.pop("blk.0.attn_output")}  # 96 and 128 wide
    assert narrow <= {"iq4_nl", "q4_0"}
    assert len({*types.values()}) > 1 and {*types.values()} <= {"q2_k", "q3_k", "q4_k"}

    # `measure` has no costs of these for rows of whole 256s.
    resize(project, target_size="5.3bpw", gguf={"types": ["q4_0", "q5_0"]})
    assert {*exported_types(project).values()} == {"q4_0", "q5_0"}
    assert "measure" not in project.computed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_size": "1MB"}, "fit can't go with target_size"),
        ({"export": "hf"}, "fit can't go with an export other than gguf"),
        ({"target_bits": 3}, "fit can't go with target_bits"),
        ({"fit": {"memory": "1GB"}}, "fit.context: required"),
        ({"fit": "12GB"}, r"as in \{memory: 12GB, context: 32768\}"),
        ({"fit": {"memory": "9MB", "context": 8192}}, "For 8,192 tokens, llama-server's cache"),
        ({"gguf": {"types": ["q4_k_m"]}}, "gguf.types"),
        ({"fit": None, "gguf": {"types": "q4_k"}}, "gguf.types has no effect without"),
    ],
)
def test_what_cannot_work_is_refused_at_planning(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_wide_model(tmp_path / "model", layers=1)
    project = sized(tmp_path, **{"fit": {"memory": "1GB", "context": 128}} | changes)
    with pytest.raises(GsqflowError, match=message):
        survey_all(load_sweep([project.config]))


def test_a_later_size_replaces_an_earlier_one_of_the_other_kind(tmp_path):
    (path := tmp_path / "c.yaml").write_text("model: m\ntarget_size: 4GB")
    config = load_sweep([path], {"fit": {"memory": "12GB", "context": 32768}}).configs[""]
    assert config.target_size is None and config.output_folder.name == "m-fit-12GB-32768"


def test_an_output_keeps_the_bytes_that_fit_first_came_to(tmp_path, monkeypatch):
    make_wide_model(tmp_path / "model", layers=1)
    project = sized(tmp_path, fit={"memory": "1GB", "context": 128})
    project.finish("preflight")
    before = project.survey().plan.config.target_bytes
    monkeypatch.setattr(engine_memory, "BATCH", 1024)  # as a later gsqflow might have it
    assert project.survey().plan.config.target_bytes == before
    resize(project, fit={"memory": "1GB", "context": 129})
    assert project.survey().plan.config.target_bytes < before


def test_fit_leaves_room_for_the_copy_of_a_tied_head(tmp_path):
    make_wide_model(tmp_path / "model", layers=1, tie_word_embeddings=True)
    project = sized(tmp_path, fit={"memory": 10**9, "context": 128}, gguf={"types": "q4_k"})
    spec = project.survey().plan.spec
    room = spec.size_range.least_bytes
    resize(project, fit={"memory": 10**9 - spec.config.target_bytes + room, "context": 128})
    size, head = exported_bytes(project), tensors_of(project.output / "export/model.gguf")
    assert "q4_k" in REPACKED and 0 <= room - size - head["token_embd.weight"].n_bytes < 5000
    assert project.read("allocate/result.json")["figures"]["model_bytes"] == size


@pytest.mark.long
@pytest.mark.parametrize("context", [512, 5000, 100_000])
def test_llama_server_takes_the_memory_that_fit_was_given(context, tmp_path):
    """As in real models, the logits decide the compute buffer unless the context is large."""
    call("llama-server", "--version")
    make_wide_model(tmp_path / "model", vocab_size=16_000, max_position_embeddings=2**17)
    project = sized(tmp_path, fit={"memory": 10**9, "context": context})
    spec = project.survey().plan.spec
    memory = 10**9 - spec.config.target_bytes + spec.size_range.greatest_bytes * 2 // 3
    resize(project, fit={"memory": memory, "context": context})
    exported_bytes(project)
    reported = reported_memory(project.output / "export/model.gguf", context)
    assert 0.9 * memory <= sum(reported.values()) <= memory
