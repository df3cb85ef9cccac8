"""Each config key is changed in turn, to find one that reaches no job's key."""

import json
import shutil
from contextlib import suppress
from typing import Literal, get_args, get_origin

import gguf
import numpy as np
import pytest
from support.tiny import SIZES

from gsqflow.config.recipe import Hessian
from gsqflow.config.schema import Config, Fit
from gsqflow.config.train import Curriculum, Graphs, Train, TrainData
from gsqflow.config.values import Section, merged
from gsqflow.errors import GsqflowError
from gsqflow.gguf.names import TABLE_NAMES, weight_name
from gsqflow.models.shape import read_shape
from gsqflow.models.sources import hub
from gsqflow.planning.graph import allocation
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.survey import survey

TEXT = {"source": "a.csv", "length": 64}
SHAPES = {
    "dense": {"model_type": "llama", "hidden_size": 256, "intermediate_size": 256},
    "sparse": {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 64},
    "gemma": {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]},
}
DISTILLING = {"steps": 9, "train": "codes", "decay": "wsd", "teacher": "cached"}
CONFIGS = [
    {"phases": "staged", "export": ["hf", "gguf"], "distill": DISTILLING, "eval": {"every": 1}},
    {"quant": {"bits": 2}, "target_bits": 3, "eval": {"tasks": "piqa", "answers": "a.csv"}},
    {"quant": {"method": "littlebit", "bits": 0.5}, "distill": {"decay": "cosine_restarts"}},
    {"model": "sparse", "experts": {"shards": 2}, "quant": {"group_size": 32}},
    {"model": "sparse", "include": "experts", "init": "rtn", "data": {"source": "a/b"}},
    {"target_size": "1MB", "model": "adapted", "adapter": "ignore"},
    {"target_size": "9MB", "model": "gemma"},
    {"target_size": "9MB", "export": "mlx"},
    {"model": "gemma", "rewrite": "mlp", "export": "gguf", "baseline": "llama-quantize"},
    {"fit": {"memory": "1GB", "context": 128}},
    {"init": {"gguf": "a.gguf"}},
    {"data": {"source": "self_chat"}},
    {"export": "gguf", "baseline": ["llama-quantize", "base.gguf"]},
    {"export": "gguf", "gguf": {"converter": "a.csv"}},
    {"quant": {"bits": 1}, "eval": {"source": "a/b"}, "distill": {"data": {"source": "a/b"}}},
    {"train": {"data": {"source": "a/b", "length": 64}, "decay": "cosine_restarts"}},
    {"train": {"data": {"graphs": {}, "length": 64}, "curriculum": {}, "decay": "wsd"}},
]
TEXTS = ("data", "eval", "distill.data", "train.data")
SERVER = {"url": "http://localhost:1/v1", "model": "m"}
# Other values for the keys whose types don't suggest one.
OTHERS = {
    "model": "sparse",
    "target_size": "2MB",
    "embedding": "q4_0",
    "head": "q4_0",
    "rewrite": False,
    "allocation": {0: {"mlp.down_proj": 4}},
    "formats": {0: {"mlp.down_proj": "q3_k"}},
    "baseline": "a.gguf",
    "tensor_types": {"ffn_down": "q3_k"},
    "layers": {0: {"quant": {"bits": 4}}},
    "include": {"mlp": 4},
    "exclude": "layers.0.mlp",
    "export": "dense",
    "card.base_model": "a/b",
    "gguf.avoid": "q2_0",
    "gguf.types": "q4_k",
    "fit.memory": "2GB",
    "fit.context": 512,
    "gguf.base": "base.gguf",
    "gguf.converter": "b.csv",
    "gumbel.kappa": [1, 2],
    "gumbel.tau": [1, 2],
    "probe.bits": [2, 4],
    "probe.group_sizes": [32],
    "eval.prompts": "a",
    "eval.tasks": "gsm8k",
    "eval.answers": "b.csv",
    "eval.texts": {"b": "b.csv"},
    "self_chat.prompts": "prompts.txt",
    "self_chat.server": SERVER,
    "eval.server": SERVER,
    "eval.base_server": SERVER,
    **{f"{text}.source": "b.csv" for text in TEXTS},
    **{f"{text}.text_field": "answer" for text in TEXTS},
}
OPTIONAL = {
    "fit": Fit,
    "train": Train,
    "train.data": TrainData,
    "train.data.graphs": Graphs,
    "train.curriculum": Curriculum,
}
# These decide where and how fast the work is done, or what is kept and shown of it.
UNKEYED = {
    *("output", "variants", "device", "threads", "cpu_precision", "gpus", "cuda", "slurm", "wandb"),
    *("max_activation_sets", "keep_activations", "checkpoint_minutes", "validation_steps"),
    *(
        "hardware",
        "keep_intermediates",
        "gguf.projector",
        "gguf.split_size",
        "card.repo",
        "card.texts",
    ),
    *(
        f"{section}.{key}"
        for section in ("distill", "train")
        for key in ("micro_batch", "activation_checkpointing", "gpus", "launcher", "ray_address")
    ),
    "revision",  # of a hub model, which is keyed as its commit
}


def leaves(section, prefix=""):
    for name, info in section.model_fields.items():
        key = prefix + (info.alias or name)
        if key in UNKEYED:
            continue
        if isinstance(info.default, Section):
            yield from leaves(type(info.default), f"{key}.")
        elif key in OPTIONAL:
            yield from leaves(OPTIONAL[key], f"{key}.")
        else:
            yield key, info


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def other_values(key, info):
    if key in OTHERS:
        return [OTHERS[key]]
    if isinstance(info.default, bool):
        return [True, False]
    return choices(info.annotation) or [1, 0.3, 3, 32, "other"]


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def jobs_of(values):
    config = Config.model_validate(merged({"model": "dense", "data": TEXT, "eval": TEXT}, values))
    return survey(config).plan.jobs


def write_empty_gguf(path, shape, type_name):
    sizes = dict.fromkeys(TABLE_NAMES.values(), (shape.vocabulary, shape.width))
    for layer in range(shape.layers):
        sizes |= {weight_name(layer, name): each for name, each in shape.linears(layer).items()}
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[type_name]
    for name, each in sizes.items():
        writer.add_tensor(name, gguf.quantize(np.zeros(each, np.float32), kind), raw_dtype=kind)
    writer.add_block_count(shape.layers)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "check_dataset", lambda _, revision: f"the commit of {revision}")
    for name, shape in SHAPES.items():
        (tmp_path / name).mkdir()
        values = SIZES | {"num_hidden_layers": 2, "intermediate_size": 128} | shape
        (tmp_path / name / "config.json").write_text(json.dumps(values))
    (tmp_path / "dense/chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "prompts.txt").write_text("a\nb")
    shutil.copytree(tmp_path / "dense", tmp_path / "adapted")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / "adapted" / name).write_text("{}")
    for name, type_name in (("a.gguf", "Q4_0"), ("base.gguf", "F16")):
        write_empty_gguf(tmp_path / name, read_shape(tmp_path / "dense"), type_name)
    for name in ("a", "b"):
        (tmp_path / f"{name}.csv").write_text(f"text,question,answer\n{name},{name},{name}\n")


def unkeyed(keys):
    """Return the config keys that reach no job's key."""
    usual = [jobs_of(config) for config in CONFIGS]

    def reaches(key, value, config, before):
        with suppress(GsqflowError, ValueError):  # this value doesn't go with this config
            after = jobs_of(merged(config, nested(key, value)))
            return {job.key for job in after.values()} != {job.key for job in before.values()}

    return {
        key
        for key, info in keys
        if not any(
            reaches(key, value, config, before)
            for config, before in zip(CONFIGS, usual, strict=True)
            for value in other_values(key, info)
        )
    }


def test_every_setting_reaches_a_key(folder):
    assert not unkeyed(leaves(Config))


@pytest.mark.parametrize("key", ["micro_batch", "gpus"])
def test_how_a_training_is_launched_reaches_no_key(folder, key):
    config = {"distill": {"steps": 9}, "train": {"data": {"source": "a/b", "length": 64}}}
    before = [job.key for job in jobs_of(config).values()]
    for name in (f"distill.{key}", f"train.{key}"):
        assert [job.key for job in jobs_of(merged(config, nested(name, 2))).values()] == before


def test_every_jobs_settings_parse_from_their_dump_and_hold_no_config(folder):
    jobs = [job for config in CONFIGS for job in jobs_of(config).values()]
    assert {job.stage for job in jobs} == set(STAGES)
    for job in jobs:
        dump = job.settings.model_dump(mode="json")
        assert job.declaration.settings.model_validate(dump).model_dump(mode="json") == dump
        assert not any(isinstance(value, Config) for _, value in job.settings)


def test_a_setting_that_is_dropped_on_its_way_is_found(folder, monkeypatch):
    sequences = [leaf for leaf in leaves(Config) if leaf[0] == "probe.sequences"]
    monkeypatch.setattr(allocation, "Hessian", lambda **_: Hessian())
    assert unkeyed(sequences) == {"probe.sequences"}
