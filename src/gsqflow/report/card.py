"""The model card of an export."""

import re
from pathlib import Path
from typing import Any

import yaml

from gsqflow.config.yaml_files import front_matter
from gsqflow.export.paths import EXPORT_FOLDERS, GGUF_FILE
from gsqflow.models.sources import MODEL_CARD, matching
from gsqflow.pipeline.methods import method_of
from gsqflow.pipeline.spec import Spec
from gsqflow.report import facts
from gsqflow.store.worklist import Worklist

LICENCE_KEYS = ("license", "license_name", "license_link")
STOCK = """```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("PATH")  # this folder, or its name on the hub
```"""
OURS = """Stock transformers doesn't read this export, so load it with gsqflow.

```python
import gsqflow

model = gsqflow.load("PATH")  # this folder, or its name on the hub
```"""
LLAMA_CPP = f"```sh\nllama-cli --model {GGUF_FILE}\n```"


def card_of(work: Worklist, export: str) -> str:
    """Return the card of one export format. It names no path of this machine."""
    spec, config = work.plan.spec, work.plan.config
    name = config.model if spec.model.revision else Path(config.model).absolute().name
    licence = _licence(spec)
    header = licence | {"pipeline_tag": "text-generation", "tags": ["gsqflow", "quantized"]}
    if spec.model.revision:
        header |= {"base_model": name, "base_model_relation": "quantized"}
    commit = f" at commit {spec.model.revision}" if spec.model.revision else ""
    rows = [("", "original", "quantized"), *facts.quality_rows(work, export)]
    lines = ["| " + " | ".join(map(_text, row)) + " |" for row in rows]
    overrides = " Some layers had settings of their own." if config.layers else ""
    made = f"quantized by gsqflow with {method_of(config).credit}"
    made = made if work.plan.layers else "written by gsqflow with its layers unquantized"
    recipe = facts.recipe_of(config)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_text(name)}, quantized",
        f"This is {_text(name)}{commit}, {made}.",
        _terms(spec, licence),
        "## Figures",
        "\n".join([lines[0], "|---|---|---|", *lines[1:]]),
        _text(facts.measured_on(work) or "It hasn't been scored yet."),
        "## Loading",
        _loading(work, export),
        "## Recipe",
        f"All else was left at gsqflow's defaults.{overrides}",
        f"{fence}yaml\n{recipe}{fence}",
    ]
    return "\n\n".join(sections) + "\n\n"


def _text(value: str) -> str:
    """Keep text from being read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|#&~])", r"\\\1", " ".join(value.split()))


def _licence(spec: Spec) -> dict[str, Any]:
    """Return what the base model's own card states."""
    values = front_matter(spec.model.folder / MODEL_CARD)
    return {key: values[key] for key in LICENCE_KEYS if key in values}


def _terms(spec: Spec, licence: dict[str, Any]) -> str:
    if stated := licence.get("license_name") or licence.get("license"):
        return f"It is under the base model's licence, {_text(str(stated))}."
    if files := matching(spec.model.folder, ["LICENSE*"]):
        return f"It is under the base model's licence: see its {_text(files[0].name)}."
    return "The base model's files state no licence. Find out its terms before you share this."


def _loading(work: Worklist, export: str) -> str:
    if export == "gguf":
        return LLAMA_CPP
    if export == "dense":
        return f"These weights are dequantized, and so as large as the original's.\n\n{STOCK}"
    stock = work.finished[work.plan.jobs["export"]].metrics.get("stock_loader", {})
    misread = stock.get(EXPORT_FOLDERS["hf"], {}).get("problem")
    if misread or not method_of(work.plan.config).stock_loaders_read_it:
        return OURS
    return f"This needs the compressed-tensors package.\n\n{STOCK}"
