"""Values keep their text, and no config ends in a traceback or takes for ever."""

import random
import re
from contextlib import suppress

import pytest
from support.direct import Direct
from support.tiny import make_model

from gsqflow.config.completion import completed
from gsqflow.config.loading import origin_of, read_values, validated
from gsqflow.config.schema import Config
from gsqflow.config.values import Section
from gsqflow.config.variants import load_sweep
from gsqflow.driver.snakemake_internals import parse_config
from gsqflow.errors import GsqflowError

LOOKALIKES = ["1.10", "007", "0042", "no", "on", "True", "1e3", "0x1F", "1_000", "2024-01-01"]
LOOKALIKES += ["12:30", "+1", ".5", "1.", "0o7", ".inf", "nan", "1234567890123456789012e5", "="]


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None):
        (tmp_path / "c.yaml").write_text(text)
        paths = [tmp_path / "c.yaml"]
        return validated(read_values(paths, overrides), origin_of(paths))

    return load


def lookalikes(count):
    source = random.Random(0)
    drawn = ("".join(source.choices("00117._e+x", k=source.randint(1, 6))) for _ in range(count))
    return LOOKALIKES + [text for text in drawn if text != "..."]


def test_a_value_that_looks_like_a_number_or_a_switch_keeps_its_text(load):
    for text in lookalikes(300):
        config = load(
            f"model: m\nrevision: {text}\noutput: {text}\nslurm:\n  account: {text}\n"
            f"data:\n  subset: {text}\n  source:\n    {text}: 2\neval:\n  prompts:\n  - {text}"
        )
        found = config.revision, config.output, config.slurm.account, config.data.subset
        assert {*found, config.data.source[0].source, *config.eval.prompts} == {text}


@pytest.mark.parametrize("text", ["1.10", "007", "1e3", "7", "1_0"])
def test_the_same_holds_on_the_command_line_and_for_a_variants_name(text, load):
    overrides = parse_config([f"revision={text}", f"slurm={{account: {text}}}", "seed=007"])
    config = load(f"model: m\nvariants:\n  {text}:", overrides)
    assert (config.revision, config.slurm.account, *config.variants) == (text,) * 3
    assert config.seed == 7


def test_numbers_and_switches_are_still_read_where_a_key_takes_them(load):
    config = load(
        "model: m\nseed: 1_000\ngptq: {damping: .50}\neval: {chat: no}\ncuda: {compile: off}\n"
        "keep_activations: 02\ntrust_remote_code: True\ntarget_size: 80_000\nhead: 06"
    )
    assert (config.seed, config.gptq.damping, config.target_bytes) == (1000, 0.5, 80000)
    assert (config.eval.chat, config.cuda.compile, config.trust_remote_code) == (False, False, True)
    assert (config.keep_activations, config.head) == (2, 6)


def test_a_tab_is_named_with_its_line_and_the_fix(load):
    with pytest.raises(GsqflowError, match=r"line 3: .* Indent with spaces"):
        load("model: m\ndata:\n\tlength: 64")


def multiplying(merge):
    levels = (", ".join([f"*a{n}"] * 9) for n in range(12))
    form = "a{}: &a{} {{<<: [{}]}}" if merge else "a{}: &a{} [{}]"
    return "\n".join(["a0: &a0 {x: 1}", *(form.format(n, n, t) for n, t in enumerate(levels, 1))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 2000 + "]" * 2000, "nested more than 64 deep"),
        ("a: " + "{a: " * 70 + "}" * 70, "nested more than 64 deep"),
        ("a: &a [*a]", "nested more than 64 deep"),
        (multiplying(merge=False), "more than 100,000 values"),
        (multiplying(merge=True), "more than 100,000 values"),
        ("#" * 1_000_001, "more than 1,000,000 characters"),
        (
            "gumbel: {steps: 1000000000000}",
            "gumbel.steps: should be less than or equal to 10000000",
        ),
        ("gumbel: {epochs: 1e9}", "comes to 32,000,000,000 steps"),
        ("distill: {batch: 1000000}", "distill.batch: should be less"),
        ("threads: 5000", "threads: should be less"),
        ("exclude: 're:(a{999}){999}'", "repeats something more than 10,000 times"),
        ("exclude: 're:(.|..|.)*\\1\\d\\d\\d\\d'", "takes too long to match"),
        ("exclude: 're:" + "(" * 3000 + ")" * 3000 + "'", "not a regular expression"),
        ('output: "a\\nb"', "control character"),
    ],
    ids=lambda value: value[:24],
)
def test_past_a_limit_a_config_is_refused(text, message, load):
    with pytest.raises(GsqflowError, match=re.escape(message)):
        completed(load(f"model: m\n{text}"))


def test_planning_refuses_what_a_run_would_stumble_on(tmp_path):
    make_model(tmp_path / "model", layers=1)
    project = Direct.around(tmp_path)
    (tmp_path / "task.yaml").write_text(multiplying(merge=False))
    for changes, message in [
        ({"output": "run<v2>"}, "It has `<v2>`"),
        ({"output": "run{v2}"}, "must not contain braces"),
        ({"include": "re:(.*)*x"}, "takes too long|matches nothing"),
        ({"eval": {"tasks": "task.yaml"}}, "more than 100,000 values"),
    ]:
        project.configure(**changes)
        with pytest.raises(GsqflowError, match=message):
            project.survey()
    project.configure()
    for text, message in [
        ('{"a": ' + "[" * 100_000, "nested more than 64 deep"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000000}', "1 to 4,096 layers"),
    ]:
        (tmp_path / "model/config.json").write_text(text)
        with pytest.raises(GsqflowError, match=message):
            project.survey()


def all_keys(section, prefix=""):
    for name, info in section.model_fields.items():
        yield prefix + (info.alias or name)
        if isinstance(info.default, Section):
            yield from all_keys(type(info.default), f"{prefix}{name}.")


def test_any_value_under_any_key_gives_a_config_or_a_message(tmp_path):
    source, keys, path = random.Random(0), list(all_keys(Config)), tmp_path / "c.yaml"
    atoms = [*LOOKALIKES, "", "~", "0", "1", "3", "-1", "1e400", "9" * 400, "a", "'²'", "q4_0"]
    atoms += ["!!binary eA==", "!!set {a}", "!!int x", "!!map x", "!a b", "*x", "name", "steps"]

    def value(depth):
        kind = source.randrange(5 if depth else 1)
        if kind == 3:
            return f"[{', '.join(value(depth - 1) for _ in range(source.randrange(3)))}]"
        return f"{{{value(0)}: {value(depth - 1)}}}" if kind == 4 else source.choice(atoms)

    accepted = 0
    for _ in range(2500):
        *outer, last = source.choice(keys).split(".")
        text = "".join(f"{name}: {{" for name in outer) + f"{last}: {value(2)}" + "}" * len(outer)
        path.write_text(text if last == "model" else f"model: m\n{text}")
        with suppress(GsqflowError):
            for config in load_sweep([path]).configs.values():
                completed(config)
            accepted += 1
    assert 250 < accepted < 2000
