"""Record what this checkout stores, for later code to be held to. Run it on a release.

PYTHONPATH=src:tests python -m support.record projects  writes format-N.tar.gz
PYTHONPATH=src:tests python -m support.record inputs    writes inputs.tar.gz

Both need llama-quantize on PATH, and the inputs `gsqflow fetch-converter` too. Set
MKL_CBWR=COMPATIBLE, as the test of the losses does. Describe a new archive's projects in stored.py,
and keep the old ones.
"""

import gc
import gzip
import json
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import yaml

from gsqflow.store.worklist import Worklist
from support import converter, llama_cpp
from support.families import make_family
from support.matrix import HERE, INPUTS, Named, merged
from support.project import CHECKOUT
from support.stopping import Killed, killed_after
from support.stored import LAST_LAYER, LOSSES, SAVED, STEPS, training_losses
from support.tiny import make_jsonl, make_model, make_text, make_tokenizer, rewrite

# Room for the default windows, and no head to store.
USUAL = {"max_position_embeddings": 512, "tie_word_embeddings": True}
NARROW = USUAL | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
FOR_GGUF = NARROW | {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.1}
UNTIED = FOR_GGUF | {"tie_word_embeddings": False}

# Under each project's config. Few linears, since a checkpoint takes tens of bytes a weight.
STORED = {
    "model": "llama",
    "device": "cpu",
    "threads": 1,
    "cpu_precision": "float32",
    "data": {"source": "calibration.jsonl", "sequences": 4, "held_out": 2, "length": 16},
    "include": ["v_proj"],
    "gumbel": {"steps": STEPS},
    "eval": {"source": "evaluation.txt", "windows": 2, "length": 16, "samples": False},
    "validation_steps": 2,
    "keep_intermediates": False,
}
GROUPS = {"quant": {"group_size": 32}}
DEFAULT_STEPS = {"gumbel": {"steps": None}}
WHOLE_LAYERS = {"include": None}
SIZED = WHOLE_LAYERS | {"target_size": "26kB"}
BUDGETED = GROUPS | {"target_bits": 2.8, "include": ["o_proj", "down_proj"]}
REFINED = {"init": {"gguf": "llama-Q4_0.gguf"}}
DISTILLED = GROUPS | {
    "gumbel": {"steps": 0},
    "distill": {"steps": STEPS, "batch": 2, "validation_steps": 2},
}
DISTILLED_CODES = merged(DISTILLED, {"distill": {"train": "codes"}})
TRAINED = GROUPS | {
    "model": "slim",
    "include": ["down_proj"],
    "train": {
        "steps": STEPS,
        "batch": 2,
        "validation_steps": 2,
        "data": {"source": "calibration.jsonl", "length": 16, "held_out": 2, "test": 2},
    },
}
LAST_LAYER_AT_4_BITS = {"layers": {1: {"quant": {"bits": 4}}}}

FINISHED = {
    "default": GROUPS | DEFAULT_STEPS | {"keep_intermediates": True, "keep_activations": "all"},
    "target-size": SIZED,
    "target-bits": BUDGETED,
    "refined": REFINED,
    "distilled": DISTILLED,
    "trained": TRAINED,
    "single-type": WHOLE_LAYERS | {"model": "untied", "quant": {"format": "q4_0"}},
    "type-in-last-layer": GROUPS | {"layers": {1: {"quant": {"format": "q4_0"}}}},
    "effort": GROUPS | DEFAULT_STEPS | {"effort": "quick", "data": {"sequences": 8}},
    "sweep": GROUPS | DEFAULT_STEPS | {"variants": {"three": {}, "four": LAST_LAYER_AT_4_BITS}},
    "changed": GROUPS | DEFAULT_STEPS,  # see `begin_a_change`
}
# Each with the job that is killed.
HALF_FINISHED = {
    "default-half": (GROUPS | DEFAULT_STEPS, LAST_LAYER),
    "q2_k-half": ({"model": "wide", "quant": {"format": "q2_k"}}, LAST_LAYER),
    "target-size-half": (SIZED | {"include": ["v_proj"], "target_size": "40.5kB"}, LAST_LAYER),
    "target-bits-half": (BUDGETED, LAST_LAYER),
    "refined-half": (REFINED, LAST_LAYER),
    "distilled-half": (DISTILLED, "distill"),
    "distilled-codes-half": (DISTILLED_CODES, "distill"),
    "training-half": (TRAINED, "train/stage-0"),
    "trained-half": (TRAINED, LAST_LAYER),
}


def record_projects(folder):
    make_stored_inputs(folder)
    for name, values in FINISHED.items():
        record_finished(folder, name, values)
    begin_a_change(Named(folder, "changed"))
    losses = {name: record_killed(folder, name, *entry) for name, entry in HALF_FINISHED.items()}
    (folder / LOSSES).write_text(json.dumps(losses, indent=1))
    scrub(folder)
    number = Named(folder, "default").read("manifest.json")["format"]
    archive(folder, HERE / f"format-{number}.tar.gz")


def make_stored_inputs(folder):
    llama_cpp.make_wide_model(folder / "llama", **FOR_GGUF)
    llama_cpp.make_wide_model(folder / "untied", **UNTIED)
    make_model(folder / "slim", layers=2, **FOR_GGUF | {"hidden_size": 16, "head_dim": 8})
    wide = {"hidden_size": 256, "num_attention_heads": 1}  # as K-quants need
    llama_cpp.make_wide_model(folder / "wide", **FOR_GGUF | wide)
    rewrite(folder / "wide", silence_most_channels)
    shrink_models(folder)
    write_text(folder)
    make_stock_file(folder, "llama", "Q4_0")


def silence_most_channels(tensors):
    """Leave 3 of 4 channels at zero, so that the model, its activations and Hessians compress."""
    silent = torch.arange(256) % 64 >= 16
    for name, tensor in tensors.items():
        if "embed" in name:
            tensor[:, silent] = 0
        elif "o_proj" in name or "down_proj" in name:
            tensor[silent] = 0


def record_finished(folder, name, values):
    project = Named(folder, name).write(merged(STORED, values))
    project.gsqflow("run", "--cores", "1")
    for report in project.output.rglob("report.html"):
        report.unlink()  # larger than the results
    shutil.rmtree(folder / ".snakemake", ignore_errors=True)


def begin_a_change(project):
    """Change a finished project's config, and kill its run once that has written the manifest."""
    project.write(yaml.safe_load(project.config.read_text()) | LAST_LAYER_AT_4_BITS)
    with patch.object(Worklist, "tidy", side_effect=Killed), suppress(Killed):
        project.finish()


def record_killed(folder, name, values, job):
    """Leave a checkpoint of `job`, and return the losses that it has when nothing kills it."""
    project = Named(folder, name).write(merged(STORED, values) | {"checkpoint_minutes": 1e-9})
    project.finish(job)
    losses = training_losses(project.output, job)
    shutil.rmtree(project.output)
    stages = {pending.name: pending.stage for pending in project.survey().pending}
    alike = [other for other, stage in stages.items() if stage == stages[job]]
    with killed_after(stages[job], alike.index(job) * len(losses) + SAVED):
        project.finish()
    return losses


def record_inputs(folder):
    make_model(folder / "llama", intermediate_size=128, **USUAL)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = llama_cpp.TEMPLATE
    tokenizer.save_pretrained(folder / "llama")
    make_family(folder / "qwen3_moe", "qwen3_moe", **NARROW)
    make_family(folder / "gemma4", "gemma4", **NARROW)
    deepseek = {"num_hidden_layers": 2, "num_key_value_heads": 2}
    make_family(folder / "deepseek_v3", "deepseek_v3", **NARROW | deepseek)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    llama_cpp.make_wide_model(folder / "wide", intermediate_size=64, **USUAL | heads)
    llama_cpp.make_wide_model(folder / "untied", **UNTIED)
    shrink_models(folder)
    write_text(folder)
    write_further_text(folder)
    table = {"self_attn.qkv_proj": 4, "self_attn.o_proj": 2, "mlp.gate_up_proj": 2}
    allocation = {"format": 1, "bits": {0: table, 1: {"mlp.down_proj": 4}}}
    (folder / "allocation.yaml").write_text(yaml.safe_dump(allocation))
    make_stock_file(folder, "wide", "Q2_K")
    make_base_file(folder, "untied")
    archive(folder, INPUTS)


def make_stock_file(folder, model, mix):
    """Write MODEL-MIX.gguf with llama-quantize, from an unquantized export."""
    unquantized = {"model": model, "quant": {"format": "bf16"}}
    project = Named(folder, "source").write(STORED | unquantized)
    project.finish("export")
    files = project.output / "export/model.gguf", folder / f"{model}-{mix}.gguf"
    llama_cpp.call("llama-quantize", *files, mix, 1)
    shutil.rmtree(project.output.parent)
    project.config.unlink()


def make_base_file(folder, model):
    """Write MODEL-BF16.gguf with llama.cpp's converter."""
    options = "--outtype", "bf16", "--outfile", f"{model}-BF16.gguf"
    subprocess.run([sys.executable, converter.__file__, model, *options], cwd=folder, check=True)


def shrink_models(folder):
    """Clear the last bits of the matrices' weights, so that they compress."""

    def coarsen(tensors):
        for tensor in tensors.values():
            if tensor.ndim > 1 and tensor.dtype == torch.bfloat16:
                tensor.view(torch.int16).bitwise_and_(~0b1111)

    for config in folder.glob("*/config.json"):
        rewrite(config.parent, coarsen)


def write_text(folder):
    make_jsonl(folder / "calibration.jsonl", documents=12)
    (folder / "evaluation.txt").write_text(make_text("evaluation", 60))


def write_further_text(folder):
    pairs = [(make_text(f"ask {n}", 3), make_text(f"reply {n}", 10)) for n in range(8)]
    rows = {
        "chats.jsonl": [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in pairs
        ],
        "answers.jsonl": [{"question": q, "answer": a[:2]} for q, a in pairs[:3]],
        "picks.jsonl": [{"q": q, "choices": a.split()[:3], "label": 1} for q, a in pairs],
    }
    for name, own in rows.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in own))
    tickets = (f"{n},{make_text(f'ticket {n}', 12)}\n" for n in range(12))
    (folder / "tickets.csv").write_text("number,answer\n" + "".join(tickets))
    task = {
        "task": "pick",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "picks.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "pick.yaml").write_text(yaml.safe_dump(task))


def scrub(folder):
    """Make the projects look as if they had run in /project, on a machine called host."""
    copies = folder.glob("outputs/**/.work/manifests/*.json")
    for path in [*folder.glob("outputs/**/manifest.json"), *copies]:
        manifest, name = json.loads(path.read_text()), path.relative_to(folder).parts[1]
        for attempt in manifest["attempts"]:
            attempt.update(host="host", command=["gsqflow", "run", f"{name}.yaml"])
        path.write_text(json.dumps(manifest, indent=2).replace(str(folder), "/project") + "\n")
    for path in folder.glob("outputs/**/*.log"):
        text = path.read_text().replace(str(folder), "/project")
        path.write_text(text.replace(sys.prefix, "/python").replace(str(CHECKOUT), "/gsqflow"))


def archive(folder, target):
    def anonymous(entry):
        entry.uid = entry.gid = entry.mtime = 0
        entry.uname = entry.gname = ""
        entry.mode = 0o755 if entry.isdir() else 0o644
        return entry

    for path in filter(Path.is_file, folder.rglob("*")):
        for private in (folder, CHECKOUT, sys.prefix):
            assert str(private).encode() not in path.read_bytes(), f"{path} names {private}"
    with gzip.GzipFile(target, "wb", mtime=0) as file, tarfile.open(fileobj=file, mode="w") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    recorders = {"projects": record_projects, "inputs": record_inputs}
    if len(sys.argv) != 2 or sys.argv[1] not in recorders:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection in a job would walk all the imports
    with TemporaryDirectory() as scratch:
        recorders[sys.argv[1]](Path(scratch).resolve())
