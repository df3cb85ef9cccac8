"""Tiny runs that between them have every stage that uses a GPU, on a device of one's choice."""

import shutil
from unittest.mock import patch

from gsqflow.evaluation import mlx_check
from support.direct import Direct
from support.families import make_family, stock_load
from support.llama_cpp import make_wide_model
from support.moments import EVERY_STEP
from support.project import NO_QUANT
from support.spoilt import make_spoilt_model
from support.stopping import killed_after
from support.tasks import write_tasks
from support.tiny import make_model, make_tokenizer
from support.training import CURRICULUM, GRAPHS, UNNAMED, reasoning_project

STEPS = 5  # a graph is recorded at the third
TRAINING = "layers/000/gumbel"
NARROW = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
SMALL = {
    "data": {"sequences": 8, "held_out": 2, "length": 16},
    "gumbel": {"steps": 3, "batch": 2},
    "hessian": {"sequential": False},
    "eval": {"windows": 2, "length": 16, "prompts": ["ab"], "samples": True},
    "cuda": {"kernels": "plain"},
    "cpu_precision": "bfloat16",  # so that a run on the CPU rounds much as the device does
    **EVERY_STEP,
}
STEADY = {"held_out": 12}  # or a few tokens with large shares would be most of a loss


def settings(device, **changes):
    merged = {name: SMALL[name] | changes[name] for name in SMALL.keys() & changes.keys()}
    return SMALL | changes | merged | {"device": device}


def finish_after_a_kill(project, stage, until=None):
    with killed_after(stage, steps=1):
        project.finish(until)
    return project.finish(until)


def dense(folder, device, until=None):
    """Generated text, chosen widths, both kinds of Hessian, scores, distillation and tasks."""
    make_model(folder / "model", layers=2, max_position_embeddings=64, **NARROW)
    # Calibration reads a file, since rounding makes the device draw other text than a CPU.
    judging = {"source": "self", "every": 1, "limit": 2}
    if not until:  # tasks come last, and planning them takes seconds
        judging |= write_tasks(folder, stock_load(folder / "model"), make_tokenizer())
        judging["tasks"] = ["tasks/pick.yaml"]
    changes = settings(
        device,
        data=STEADY,
        include=["v_proj", "down_proj"],
        target_bits=3,
        probe={"bits": [2, 4]},
        layers={1: {"hessian": {"sequential": True}}},
        distill={"steps": 3, "batch": 2, "train": "codes", "teacher": "cached"},
        eval=judging,
    )
    return finish_after_a_kill(Direct.around(folder, **changes), "distill", until)


def staged(folder, device, until="layers/000/pack"):
    """The paper's phases, with several draws of noise in a step."""
    make_model(folder / "model", layers=1, **NARROW)
    gumbel = {"hessian_steps": 3, "noise_batch": 1}
    changes = settings(device, recipe="paper", gumbel=gumbel, exclude=["gate_proj", "up_proj"])
    return Direct.around(folder, **changes).finish(until)


def experts(folder, device, until=None):
    make_family(folder / "model", "qwen3_moe", num_hidden_layers=1, **NARROW)
    changes = settings(device, include=["v_proj", "experts"], experts={"shards": 2})
    return finish_after_a_kill(Direct.around(folder, **changes), "expert_gumbel", until)


def factors(folder, device, until=None):
    """Binary factors, distilled from a live teacher."""
    make_model(folder / "model", layers=1, hidden_size=128, intermediate_size=128)
    changes = settings(
        device,
        quant={"method": "littlebit", "bits": 1},
        include="up_proj",
        distill={"steps": 2, "batch": 2},
        export=["hf", "dense"],
    )
    return finish_after_a_kill(Direct.around(folder, **changes), "factor_train", until)


def k_quant(folder, device, until=None):
    """A GGUF file is written, and then refined and scored beside the result."""
    make_wide_model(folder / "model", layers=1)
    # With less text, GPTQ does worse than rounding, and its file is taken for another model's.
    start = settings(device, quant={"format": "q2_k"}, include="v_proj", data={"sequences": 64})
    project = Direct.around(folder, **start)
    project.finish("export")
    shutil.copy(project.output / "model.gguf", folder / "start.gguf")
    refining = {"init": {"gguf": "start.gguf"}, "baseline": ["start.gguf"]}
    project.configure(**settings(device, **refining, include="v_proj"))
    return project.finish(until)


def sized(folder, device, until=None):
    """A target size, which chooses codebooks, and types for the embedding and the head.

    It is padded, distilled behind those, and also scored on conversations.
    """
    make_wide_model(folder / "model", layers=1, intermediate_size=224)
    (folder / "prompts.txt").write_text("a\nb")
    formats = {0: {"mlp.up_proj": "iq4_xs"}}
    changes = settings(
        device,
        data=STEADY,
        target_size="690kB",
        rewrite=["mlp"],
        include=["v_proj", "up_proj"],
        formats=formats,
        distill={"steps": 2, "batch": 2},
        eval={"texts": {"chat": {"source": "self_chat", "length": 48}}},
        self_chat={"prompts": "prompts.txt"},
    )
    return Direct.around(folder, **changes | NO_QUANT).finish(until)


def thinking(folder, device, until=None):
    """Training from random weights, with latent thoughts."""
    data = GRAPHS | {"held_out": 1, "test": 1}
    train = CURRICULUM | {"data": data, "steps": 2, "batch": 2, "curriculum": {"stages": 1}}
    changes = settings(device, train=train, include="v_proj", max_layers=1)
    for name in ("data", "eval"):
        changes[name] = changes[name] | UNNAMED
    changes["eval"] |= {"samples": False}
    return finish_after_a_kill(reasoning_project(folder, **changes), "train", until)


def per_layer(folder, device, until=None):
    """Gemma 4's embedding by layer is quantized."""
    make_family(folder / "model", "gemma4", hidden_size_per_layer_input=32)
    only = {"include": "q_proj", "max_layers": 1, "export": "dense"}
    changes = settings(device, data=STEADY, per_layer_embedding="q8_0", **only)
    return Direct.around(folder, **changes).finish(until or "export")


def for_mlx(folder, device, until=None):
    """Codes with biases are chosen for a size, trained and distilled."""
    make_model(folder / "model", layers=1, **NARROW)
    changes = settings(
        device,
        data=STEADY,
        export="mlx",
        target_size="1MB",
        probe={"bits": [2, 3]},
        include=["v_proj", "down_proj", "o_proj"],
        distill={"steps": 2, "batch": 2, "rate": 1e-4},
    )
    with patch.object(mlx_check, "PACKAGE", "no_such_package"):  # which takes no GPU
        return Direct.around(folder, **changes | NO_QUANT).finish(until)


RUNS = dense, staged, experts, factors, k_quant, sized, thinking, per_layer, for_mlx
WHOLE_RUNS = {run.__name__: run for run in RUNS}


def one_linear(folder, device, noise_batch=None, **cuda):
    """Return a project that Triton's interpreter can afford. Gradients cross the whole block."""
    make_model(folder / "model", layers=1, **NARROW)
    # The rates are high, so that a wrong or missing update shows in the next step's loss.
    gumbel = {"steps": STEPS, "logit_rate": 3e-3, "scale_rate": 0.05, "noise_batch": noise_batch}
    changes = settings(device, cuda=cuda, gumbel=gumbel, include="v_proj")
    changes["cpu_precision"] = cuda.get("precision", "bfloat16")
    return Direct.around(folder, **changes)


def spoilt(folder, device):
    """A model that needs float32, from generating text to distillation."""
    make_spoilt_model(folder / "model")
    changes = settings(
        device,
        include="mlp.c_proj",
        export="dense",
        eval={"source": "self"},
        distill={"steps": 2, "batch": 2, "teacher": "cached"},
    )
    return Direct.around(folder, **changes | {"cpu_precision": "float32"}).finish()


def on_a_card(memory, folder, device):
    """Both tables are quantized and distilled behind, and the model writes its evaluation text."""
    make_wide_model(folder / "model", layers=1)
    changes = settings(
        device,
        data=STEADY,
        hardware={"gpu_memory": memory},
        quant={"format": "q4_0"} | NO_QUANT["quant"],
        include="v_proj",
        embedding="q8_0",
        head="q8_0",
        distill={"steps": 2, "batch": 2, "rate": 1e-4},
        eval={"source": "self"},
    )
    return Direct.around(folder, **changes).finish()


def pooled(family, folder, device):
    make_family(folder / "model", family, num_hidden_layers=1, **NARROW)
    changes = settings(device, gumbel={"steps": 12, "pool": 4}, activation_type="int8")
    include = "v_proj" if family == "llama" else "experts"
    return Direct.around(folder, **changes, include=include).finish("export")
