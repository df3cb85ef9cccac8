"""A private path in every config key and model file that can hold one reaches no released byte."""

import json
from contextlib import chdir

import gguf
import numpy as np
import pytest
import sentencepiece
import yaml
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import converter, llama_cpp
from support.direct import Direct
from support.families import stock_load
from support.project import contents
from support.server import serving
from support.tasks import write_tasks
from support.tiny import make_jsonl, make_text

from gsqflow.config.schema import Config
from gsqflow.report.public_files import public_values, without_local_paths
from gsqflow.report.recipe import recipe_values
from gsqflow.report.release import write_release

SECRET = "confidential"
PATH = f"/srv/{SECRET}/step-900"
# These hold no path: a hub must know their values, or the environment that of the last.
NAMES = ("revision", "subset", "split", "api_key_env", "repo", "base_model")
CHAT = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
QUICK = {"device": "cpu", "threads": 1, "cpu_precision": "float32", "gumbel": {"steps": 0}}


def text_keys(schema, definitions, key=()):
    """Yield the keys that take any text, with `*` for a name that the user chooses."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    forms = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")]
    inner = [(form, key) for form in forms]
    inner += [(value, (*key, name)) for name, value in schema.get("properties", {}).items()]
    inner.append((schema.get("additionalProperties"), (*key, "*")))
    for value, name in inner:
        if isinstance(value, dict):
            yield from text_keys(value, definitions, name)
    pattern = schema.get("pattern", "")
    is_number = r"\d" in pattern or pattern == "^[234568]g(32|64|128)$"
    is_choice = "enum" in schema or "const" in schema or is_number
    if schema.get("type") == "string" and not is_choice:
        yield key


def planted_keys(value, key=()):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from planted_keys(inner, (*key, "*" if key[-1:] == ("texts",) else name))
    elif isinstance(value, list):
        for inner in value:
            yield from planted_keys(inner, key)
    elif SECRET in str(value):
        yield key


def edit_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def trained_sentencepiece(folder):
    (text := folder / f"{SECRET}.txt").write_text(make_text("pieces", 300).replace(" ", "\n"))
    sentencepiece.SentencePieceTrainer.train(
        input=text, model_prefix=folder / SECRET, vocab_size=30, hard_vocab_limit=False,
        minloglevel=2,
    )  # fmt: skip
    return folder / f"{SECRET}.model"


def plant_in_model(model):
    """Leave the paths that transformers, Trainer, axolotl and their like leave."""
    places = {"_name_or_path": f"{SECRET}/run", "output_dir": PATH, "runs": [f"~/{SECRET}/a"]}
    edit_json(model / "config.json", **places, trainer={"data": f"../{SECRET}/a.jsonl"})
    spelled = [f"out/{SECRET}/3", f"data/{SECRET}.jsonl", f"$HOME/{SECRET}/a", f"--data {PATH}"]
    edit_json(model / "config.json", arguments=[*spelled, f"/{SECRET}"])
    edit_json(model / "generation_config.json", _name_or_path=PATH)
    edit_json(model / "preprocessor_config.json", **places)
    edit_json(
        model / "tokenizer_config.json",
        name_or_path=PATH,
        special_tokens_map_file=f"{SECRET}.json",
        cache=rf"C:\Users\{SECRET}\cache",
    )
    card = {"base_model": PATH, "datasets": [f"{PATH}.jsonl", f"{SECRET}/a.jsonl"]}
    card |= {"model-index": [{"name": PATH}], "tags": [f"base_model:adapter:{PATH}"]}
    card |= {"license": "other", "license_link": f"{PATH}/terms.txt"}
    (model / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\nTrained in {PATH}.")
    weights = {n: tensor.clone() for n, tensor in load_file(model / "model.safetensors").items()}
    save_file(weights, model / "model.safetensors", {"format": "pt", "source": PATH})


def write_projector(path):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_name(PATH)
    writer.add_description(f"From {PATH}")
    writer.add_tensor("v.blk.0.attn_q.weight", np.ones((32, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def texts(folder, seed, mixed):
    """Return a text's keys in both of their forms, by `mixed`."""
    make_jsonl(path := folder / f"{SECRET}-{seed}.jsonl", seed)
    path.write_text(path.read_text().replace('"text"', json.dumps(PATH)))
    text = {"source": str(path), "text_field": PATH}
    return {"source": [text]} if mixed else text


def config_of(folder, name, mixed=False, **changes):
    config = QUICK | {"model": str(folder / "model"), "output": str(folder / f"{SECRET}-{name}")}
    config["data"] = texts(folder, 0, mixed) | {"sequences": 8, "length": 32}
    config["eval"] = texts(folder, 1, mixed) | {"windows": 2, "length": 32, "samples": False}
    config["eval"] |= {"texts": {"more": texts(folder, 2, mixed)}, "prompts": [PATH]}
    config["eval"] |= changes.pop("eval", {})
    config["card"] = {"texts": {texts(folder, 1, mixed=False)["source"]: "A public name"}}
    return config | changes


def whole_model_keys(folder, mixed, **changes):
    both = {"steps": 4, "batch": 2} | changes
    return {
        "train": both | {"rate": 1e-3, "data": texts(folder, 3, mixed) | {"length": 32}},
        "distill": both | {"data": texts(folder, 4, mixed) | {"sequences": 4}},
    }


def project_of(folder, config):
    project = Direct(folder)
    project.output = folder / config["output"]
    project.config.write_text(yaml.safe_dump(config))
    return project


def released(folder, config):
    (project := project_of(folder, config)).finish()
    with chdir(folder):
        write_release(project.output, {"": project.survey()})
    return contents(project.output / "release")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_planted_path_is_in_any_released_byte(tmp_path):
    converter.require()
    folder = tmp_path / SECRET
    tokenizer = llama_cpp.make_wide_model(model := folder / "model", layers=1)
    original = stock_load(model)
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(model)
    plant_in_model(model)
    (allocation := folder / f"{SECRET}.yaml").write_text(f"# {PATH}\nformat: 1\nbits: {{}}\n")
    (prompts := folder / f"{SECRET}-prompts.txt").write_text(
        "".join(f"What is in {PATH}{n}?\n" for n in range(20))
    )
    (script := folder / f"{SECRET}.py").write_text(
        f"import runpy\nrunpy.run_path({converter.__file__!r}, run_name='__main__')"
    )
    tasks = write_tasks(folder, original, tokenizer)
    tasks |= {"tasks": [str(folder / tasks["tasks"][0])], "answers": str(folder / "answers.json")}
    configs = []

    def check(config):
        configs.append(config)
        files = released(folder, config)
        assert "README.md" in files and any(n.endswith((".gguf", ".safetensors")) for n in files)
        assert not [n for n, data in files.items() if SECRET.encode() in n.encode() + data.lower()]
        return files

    with serving(original, tokenizer) as (url, _):
        server = {"url": url.replace("/v1", f"/{SECRET}/v1"), "model": PATH}
        unused = {
            "wandb": dict.fromkeys(["project", "entity", "name"], PATH),
            "slurm": dict.fromkeys(["account", "constraint", "partition", "gpu_partition"], PATH),
        }
        own_writer = config_of(
            folder,
            "own",
            quant={"bits": 4, "group_size": 32},
            export=["hf", "gguf"],
            allocation=str(allocation),
            include=[{"pattern": f"re:.*v_proj|{PATH}"}],
            exclude=[f"re:.*q_proj|{PATH}"],
            gguf={"projector": write_projector(folder / f"{SECRET}-projector.gguf")},
            eval=tasks | {"limit": 2, "server": server, "base_server": server},
            **unused,
        )
        assert {"config.json", "Modelfile", "mmproj-model-F16.gguf"} <= check(own_writer).keys()

    with serving(lambda _, asked: make_text(str(asked), 40), tokenizer) as (url, _):
        server = {"url": url.replace("/v1", f"/{SECRET}/v1"), "model": PATH}
        chatting = {"self_chat": {"prompts": str(prompts), "server": server}, "quant": {"bits": 4}}
        chatting["data"] = {"source": "self_chat", "sequences": 2, "length": 128}
        check(config_of(folder, "chatting", **chatting))

    typed = {"quant": {"format": "q8_0"}, "slurm": {"gres": f"gpu:{SECRET}"}}
    typed["keep_intermediates"] = True  # for the converter's file
    check(config_of(folder, "converted", gguf={"converter": str(script)}, **typed))
    base = folder / f"{SECRET}-converted/convert/base.gguf"
    assert SECRET.encode() in base.read_bytes().lower()
    sized = {"target_size": "500kB", "probe": {"sequences": 2}, "slurm": {"gpu_model": PATH}}
    check(config_of(folder, "based", gguf={"base": str(base)}, **sized))

    stock = folder / f"{SECRET}-stock.gguf"
    noted = [f"quantize.imatrix.{key}=str:{PATH}" for key in ("file", "dataset")]
    overrides = (word for each in noted for word in ("--override-kv", each))
    llama_cpp.call("llama-quantize", *overrides, base, stock, "Q4_0", 1)
    check(config_of(folder, "refined", init={"gguf": str(stock)}, baseline=str(stock)))

    trained_sentencepiece(folder).rename(model / "spare.model")
    for mixed in (False, True):
        trained = whole_model_keys(folder, mixed) | {"quant": {"bits": 4}}
        assert "spare.model" in check(config_of(folder, f"trained-{mixed}", mixed, **trained))

    # No cluster is at that address, so this config gets only as far as the card's recipe.
    on_ray = whole_model_keys(folder, False, launcher="ray", ray_address=PATH)
    configs.append(config_of(folder, "ray", **on_ray))
    recipe = recipe_values(project_of(folder, configs[-1]).survey().plan.config, hub=())
    assert recipe["train"] and recipe["distill"] and SECRET not in str(recipe)

    get_peft_model(original, LoraConfig(r=2, target_modules=["v_proj"])).save_pretrained(folder)
    for path in folder.glob("adapter_*"):
        path.rename(model / path.name)
    edit_json(model / "adapter_config.json", base_model_name_or_path=PATH)
    check(config_of(folder, "adapted", adapter="merge", quant={"bits": 4}))

    schema = Config.model_json_schema()
    keys = {key for key in text_keys(schema, schema["$defs"]) if key[-1] not in NAMES}
    keys.remove(("card", "texts", "*"))  # which is written for the card, and whose key is planted
    keys.discard(("target_size",))  # which is refused unless it is a number with its unit
    keys.remove(("layers", "*", "init", "gguf"))  # which is refused within `layers`
    assert not keys - {key for config in configs for key in planted_keys(config)}


def test_a_sentencepiece_model_loses_its_paths_and_splits_text_as_before(tmp_path):
    path, text = trained_sentencepiece(tmp_path), make_text("other", 50)
    public = without_local_paths(path)
    assert SECRET.encode() in path.read_bytes() and SECRET.encode() not in public
    before, after = (
        sentencepiece.SentencePieceProcessor(model_proto=data)
        for data in (path.read_bytes(), public)
    )
    assert before.encode(text) == after.encode(text)


def test_what_a_loader_needs_stays_in_a_config():
    needed = {
        "vision_tower": "openai/clip-vit-base",
        "auto_map": {"AutoModel": "org/repo--modeling.Model", "AutoConfig": "configuration.Config"},
        "added_tokens_decoder": {"7": {"content": "/no/think"}},
        "extra_special_tokens": ["/a/b"],
        "license_link": "https://example.org/terms/of/use",
        "rule": "/",
        "targets": [r"re:.*\.q_proj$"],
        "chat_template": "{{ a }}</s>/b/c",
    }
    assert public_values(needed) == needed
    local = {"auto_map": {"AutoModel": f"{PATH}--modeling.Model"}}
    assert public_values(local) == {"auto_map": {"AutoModel": "modeling.Model"}}
