"""Sizes as people write them, and unsetting a key from the command line."""

import random

import pytest
import yaml
from support.direct import Direct
from support.project import LEFT_OUT
from support.tiny import make_model

from gsqflow.config.loading import _keys
from gsqflow.config.schema import Config, size_name
from gsqflow.config.variants import load_sweep
from gsqflow.driver.snakemake_internals import parse_config
from gsqflow.errors import GsqflowError
from gsqflow.store.history import begin_attempt
from gsqflow.store.output import plan_all, survey_all


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "c.yaml").write_text(f"model: m\n{text}")
        return load_sweep([tmp_path / "c.yaml"], parse_config(overrides)).configs[""]

    return load


def test_any_size_is_read_to_the_byte_and_its_name_reads_the_same():
    draw = random.Random(0)
    for _ in range(300):
        thousandths, power = draw.randrange(1, 10**5), draw.randrange(1, 4)
        is_binary = draw.random() < 0.3
        unit = "kMG"[power - 1] + "i" * is_binary + draw.choice(["B", ""])
        text = f"{thousandths // 1000}.{thousandths % 1000:03d}{draw.choice(['', ' '])}{unit}"
        expected = thousandths * (1024 if is_binary else 1000) ** power // 1000
        for spelling in (draw.choice([text, text.lower(), text.upper()]), size_name(expected)):
            assert Config(model="m", target_size=spelling).target_bytes == expected, spelling


@pytest.mark.parametrize("text", ["3.5G", "3500M", "3.5e9", "3_500_000_000", "3500000000.0"])
def test_a_size_is_the_same_in_the_file_and_on_the_command_line(text, load):
    configs = load(f"target_size: {text}"), load("", f"target_size={text}")
    assert [config.target_bytes for config in configs] == [3_500_000_000] * 2


@pytest.mark.parametrize("text", ["3,5GB", "3.5", "3.5Gbit", "-1GB", "GB", "true", "1e99GB", "0"])
def test_what_is_no_size_is_refused(text, load):
    with pytest.raises(GsqflowError, match="target_size: expected a size"):
        load(f"target_size: {text}")


def test_a_part_of_50_bytes_is_refused_but_a_stored_config_may_hold_it(load):
    with pytest.raises(GsqflowError, match=r"split_size: 50 bytes .* such as 50GB"):
        load("gguf: {split_size: 50}")
    assert Config(model="m", gguf={"split_size": 50}).gguf.split_size == 50


@pytest.mark.parametrize(
    ("changes", "is_sweep"), [({}, False), ({"output": None}, False), ({}, True)]
)
def test_an_output_that_began_a_byte_short_keeps_its_folder_and_keys(
    changes, is_sweep, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path)

    def planned(size):
        sizes = [size] if is_sweep else size
        project.configure(target_size=sizes, export="hf", quant={"bits": LEFT_OUT}, **changes)
        (work,) = plan_all(project.config, None).values()
        return work

    def identity(work):
        return work.layout.root, [job.key for job in work.plan.jobs.values()]

    assert planned("4.1GB").plan.config.target_bytes == 4_100_000_000
    planned(4_099_999_999)
    (begun,) = survey_all(load_sweep([project.config])).values()
    begun.layout.root.mkdir(parents=True)
    if is_sweep:
        (begun.layout.root.parent / ".sweep").touch()
    begin_attempt(begun, 1)
    assert identity(planned("4.1GB")) == identity(begun)
    assert planned("4.2GB").plan.config.target_bytes == 4_200_000_000


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def test_null_on_the_command_line_is_never_refused_for_its_type(load):
    """It is the key's own null where there is one, and else the key's default."""
    default = load("").model_dump()
    sections = {key.rpartition(".")[0] for key in _keys(Config)}
    for key in _keys(Config):
        first, _, rest = key.partition(".")
        # Within these, one key needs another.
        if key == "model" or (rest and (first in ("train", "init", "fit") or "server" in rest)):
            continue
        value = yaml.safe_dump(nested(rest, None), default_flow_style=True) if rest else "null"
        ours, usual = load("", f"{first}={value}").model_dump(), default
        for name in key.split("."):
            ours, usual = ours[name], usual[name]
        assert ours is None or ours == usual or key in sections, key


def test_null_unsets_what_the_file_states(load):
    text = "target_size: 4GB\nhead: q6_k\nseed: 3\nquant: {bits: 3, group_size: 32}\nexport: dense"
    unset = "target_size=null", "head=~", "seed=null", "quant={bits: null}", "export="
    config = load(text, *unset, "distill={clip: null}")
    assert config == load("quant: {group_size: 32}\ndistill: {clip: null}\nhead:\ntarget_size:")
    assert config.distill.clip is None and "bits" not in config.quant.model_fields_set
    with pytest.raises(GsqflowError, match="did you mean seed"):
        load("", "sead=null")
