"""Run a config at a real model's sizes on the hollow device, and count memory and traffic."""

import gc
import runpy
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from gsqflow.config.recipe import Gptq
from gsqflow.formats.lookup import gguf_format
from gsqflow.jobs import execute, running
from gsqflow.methods.gptq.inverse_hessian import InverseHessian
from gsqflow.methods.gptq.solver import Solver, gptq
from gsqflow.models import generation
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.graph.result_files import TOKENS
from support.direct import Direct
from support.simulated_cuda import product
from support.simulated_cuda.hollow import hollow_out
from support.simulated_cuda.hollow_files import save_with_holes
from support.simulated_cuda.state import state
from support.tiny import make_tokenizer

REAL_LAYERS = 2  # the first has one stream of inputs; the later ones are copies of the second
GENERATED_TOKENS = 2  # for each window, since the cache has its full size from the first
_run_path, _sample_tokens = runpy.run_path, generation.sample_tokens


def make_model(folder, shape):
    config = AutoConfig.for_model(**{"max_position_embeddings": 8192} | shape, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    save_with_holes(dict(model.named_parameters()), folder / "model.safetensors", {"format": "pt"})


def measure(folder, shape, config, until=None):
    """Return, by job, its counts and its peak, with what `plan` projects of them."""
    make_model(folder / "model", shape)
    (folder / "text.txt").write_text("Nothing reads this.")
    project, jobs = Direct(folder), {}
    cuda = config.get("cuda", {}) | {"kernels": "triton", "compile": False, "graphs": False}
    forced = {"device": "cuda", "cuda": cuda}
    paths = {"model": "model", "output": project.output.name}
    project.config.write_text(yaml.safe_dump(config | forced | paths))
    plan = project.survey().plan
    hollow_out(plan.config.hardware.gpu_memory)
    estimates, copied = Estimates(plan), set()

    @contextmanager
    def count(name, _stage):
        gc.collect()
        state.counts.clear()
        state.peak, job = state.allocated, plan.jobs[name]
        yield
        if job.uses_gpu and name not in copied:
            planned = {"planned peak": estimates.gpu_memory_bytes(job)}
            planned |= {"planned bytes": estimates.traffic_bytes(job)}
            jobs[name] = {"peak": state.peak, **state.counts, **planned}

    def script(path):
        def run(settings, io):
            job = io._job
            is_deep = len(plan.layers) > 2 * REAL_LAYERS and job.stage != "score"
            if is_deep and job.layer is not None and job.layer >= REAL_LAYERS:
                copied.add(job.name)
                return _copy_of_an_earlier(plan, job, io)
            return _stand_in(job, settings, io) or _run_path(path)["run"](settings, io)

        return {"run": run}

    with (
        product.around_each_job(count),
        patch.object(running.runpy, "run_path", script),
        patch.object(generation, "sample_tokens", _few_tokens),
        patch.object(execute, "choose_device", lambda _: torch.device("cuda", 0)),
    ):
        project.finish(until)
    return jobs


def launches_per_column(name):
    """Count the kernels that GPTQ launches for each column of a matrix in a GGUF type."""
    hollow_out(10**10)
    device, stored_as, width = torch.device("cuda", 0), gguf_format(name), 1024
    inverse = InverseHessian.identity(width, device)
    weight, solver = torch.empty(4096, width, device=device), Solver(Gptq(), fused=True)
    state.counts.clear()
    gptq(weight, replace(inverse, damping=0.1), stored_as, solver)
    return state.counts["launches"] / width


def _stand_in(job, settings, io):
    """Skip the work that needs values, and has no GPU in a real run."""
    if job.stage == "tokenize" and not job.uses_gpu:
        count = settings.sequences + settings.held_out + settings.windows
        io.save(TOKENS, {"tokens": torch.zeros(count, settings.length, dtype=torch.int32)})
    elif job.stage == "export":
        (io.folder / "model").symlink_to(io.sources.model.absolute())
        return {"stock_loader": {}}
    elif job.stage != "preflight":
        return None
    return {"stand_in": True}


def _copy_of_an_earlier(plan, job, io):
    if job.makes_activations:
        return io.inputs["activations"].metrics
    earlier = plan.at(REAL_LAYERS - 1, job.stage, job.shard)
    folder, record = io.results.find(earlier)
    for name in record.files:
        if (folder / name).exists():
            (io.folder / name).hardlink_to(folder / name)
    return record.metrics


def _few_tokens(model, start_token, draws):
    columns = _sample_tokens(model, start_token, draws)
    for _ in range(GENERATED_TOKENS):
        next(columns)
    yield from torch.randint(256, (draws.shape[1], len(draws), 1))
