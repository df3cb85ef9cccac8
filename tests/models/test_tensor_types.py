"""Types by GGUF's names, and `--tensor-type-file`. The oracle is llama-quantize itself."""

import random
import re
import shutil
import subprocess

import pytest
from support import llama_cpp
from support.gguf_files import around, types_of
from support.project import NO_QUANT

from gsqflow.errors import GsqflowError
from gsqflow.gguf.type_file import read_type_file
from gsqflow.report.release import write_release

QUICK = {"gumbel": {"steps": 0}, "init": "rtn"}
PATTERNS = [
    *("attn_v", "ATTN_Q", "blk.1.ffn_down", r"blk\.[02]\.ffn_(up|gate)", "ffn", "output", "blk.2"),
    *(r"^output\.weight$", "token_embd", r"\.(\d*[02468])\.attn_k", "weight$", r"attn_\D\.w"),
]


def in_format(name):
    return {"quant": NO_QUANT["quant"] | {"format": name}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A folder with a model, and its unquantized file."""
    folder = tmp_path_factory.mktemp("types")
    llama_cpp.make_wide_model(folder / "model", layers=3, num_attention_heads=8)
    (project := around(folder, **in_format("bf16"))).finish(until="export")
    shutil.copyfile(project.output / "export/model.gguf", folder / "base.gguf")
    shutil.rmtree(project.output)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def planned(folder, **changes):
    """Return the type that the plan gives each matrix, by its name in a file."""
    plan = around(folder, **changes).survey().plan
    names = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
    types = {"token_embd": plan.config.embedding, "output": plan.config.head}
    for layer, choice in plan.choices.items():
        for module, scheme in choice.linears.items():
            part = module.rpartition(".")[2].removesuffix("_proj")
            types[f"blk.{layer}.{names.get(part, f'ffn_{part}')}"] = scheme.format
    return types


@pytest.mark.parametrize("seed", range(6))
def test_a_publishers_file_gives_the_types_that_llama_quantize_gives(folder, seed):
    llama_cpp.call("llama-imatrix", "--version")
    chance = random.Random(seed)
    # llama-quantize turns the `\D` into `\d`, which then matches nothing.
    patterns = chance.sample(PATTERNS[:-1], chance.randint(1, 5))
    entries = [f"{each}={chance.choice(['Q3_K', 'q5_K', 'iq4_xs', 'q8_0'])}" for each in patterns]
    (file := folder / "theirs.txt").write_text(chance.choice(" \n\t").join(entries))
    command = ["llama-quantize", "--dry-run", "--tensor-type-file", file, folder / "base.gguf"]
    printed = subprocess.run([*command, "Q5_K_S"], capture_output=True, errors="replace").stderr
    expected = dict(re.findall(r"\] (\S+)\.weight +- .* -> .*\((\w+)\)", printed.lower()))
    assert len(expected) == 3 * 7 + 2
    assert planned(folder, allocation="theirs.txt", **in_format("q5_k_s")) == expected
    formats = dict(entry.split("=") for entry in entries)
    assert planned(folder, formats=formats, **in_format("q5_k_s")) == expected


def test_a_layers_own_entry_wins_and_then_the_configs_patterns(folder):
    (folder / "theirs.txt").write_text("attn_v=q8_0 attn=q6_k token_embd=q8_0 ffn_up=f32")
    formats = {"blk.1.attn": "q3_k", 1: {"self_attn.v_proj": "q2_k"}}
    changes = {"formats": formats, "allocation": "theirs.txt", "embedding": "q5_k"}
    types = planned(folder, **changes, **in_format("q4_k"))
    expected = {"blk.0.attn_v": "q8_0", "blk.0.attn_q": "q6_k", "blk.0.ffn_down": "q4_k"}
    expected |= {"blk.1.attn_v": "q2_k", "blk.1.attn_q": "q3_k", "token_embd": "q5_k"}
    assert expected.items() <= types.items() and "blk.0.ffn_up" not in types


def test_a_pattern_moves_no_key_before_the_first_layer_that_it_matches(folder):
    plain, named = (
        around(folder, formats={"attn_v": "q6_k"} | more, **in_format("q4_k")).survey().plan.jobs
        for more in ({}, {"blk.2.ffn_down": "q8_0"})
    )
    moved = {job.layer for name, job in plain.items() if named[name].key != job.key}
    assert moved == {2, None}


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ({"blk.3.ffn_down": "q4_k"}, r"`blk.3.ffn_down` matches no tensor.* has attn_q, attn_k"),
        ({"attn_norm": "q4_k"}, "`attn_norm` matches no tensor"),
        ({"v_proj": "bf16"}, "`v_proj` matches no tensor"),
        ({PATTERNS[-1]: "q4_k"}, "matches no tensor"),
        ({"attn_(": "q4_k"}, r"formats.attn_\(.*: not a regular expression"),
        ({"attn_v": "q4"}, "formats.attn_v: should be 'iq1_s'"),
        ({3: {"mlp.up_proj": "q4_k"}}, "no layer 3 with a linear mlp.up_proj"),
    ],
)
def test_a_wrong_pattern_is_refused_in_planning(folder, formats, message):
    with pytest.raises(GsqflowError, match=message):
        around(folder, formats=formats, **in_format("q4_k")).survey()


def test_a_runs_own_file_gives_its_types_to_llama_quantize_and_to_another_run(folder, monkeypatch):
    formats = {"blk.0.attn_output": "q2_k", "attn_v": "q5_1", "blk.1.ffn": "bf16", "embd": "q3_k"}
    (project := around(folder, formats=formats, **in_format("q4_0"), **QUICK)).finish()
    ours = types_of(project.output / "model.gguf")
    names = "blk.0.attn_output", "blk.2.attn_v", "blk.1.ffn_up", "token_embd", "blk.1.attn_output"
    assert [ours[name] for name in names] == [*formats.values(), "q4_0"]
    monkeypatch.chdir(folder)
    write_release(project.output, {"": project.survey()})
    (released,) = project.output.glob("release/tensor-types/*.txt")
    assert released.read_text() == (project.output / "tensor-types.txt").read_text()

    llama_cpp.call("llama-quantize", "--tensor-type-file", released, "base.gguf", "b.gguf", "Q8_0")
    assert types_of(folder / "b.gguf") == ours
    shutil.copyfile(released, "types.txt")
    again = planned(folder, allocation="types.txt", output="again", **NO_QUANT)
    assert again == {name: kind for name, kind in ours.items() if kind != "bf16"}


@pytest.mark.parametrize("seed", range(20))
def test_entries_are_read_in_order_however_they_are_laid_out(tmp_path, seed):
    chance = random.Random(seed)
    entries = [(chance.choice(PATTERNS), chance.choice(["q4_K", "BF16", "f32"])) for _ in range(8)]
    gaps = [" ", "\t", "\n", "\r\n", "\n\n", "  # attn_k=q2_k\n"]
    text = "".join(chance.choice(["=", " = "]).join(pair) + chance.choice(gaps) for pair in entries)
    (path := tmp_path / "types").write_bytes(text.encode(chance.choice(["utf-8-sig", "utf-16"])))
    expected = {}
    for pattern, name in entries:
        expected.setdefault(pattern.lower(), None if name == "f32" else name.lower())
    assert list(read_type_file(path).items()) == list(expected.items())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attn_v q4_k", "expected PATTERN=TYPE.*got 'attn_v'"),
        ("=q4_k", "expected PATTERN=TYPE"),
        ("attn_v=", "expected PATTERN=TYPE"),
        ("attn_v=iq4_ks", "makes no type 'iq4_ks'"),
        ("attn_v=q4_k,attn_k=q4_k", "makes no type 'q4_k,attn_k=q4_k'"),
        ("attn_(v=q4_k", "not a regular expression"),
    ],
)
def test_a_wrong_entry_is_named_with_its_line(tmp_path, line, message):
    (path := tmp_path / "types").write_text(f"ffn=q4_k\n{line}\n")
    with pytest.raises(GsqflowError, match=f"types, line 2: .*{message}"):
        read_type_file(path)
