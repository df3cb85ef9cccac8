"""`gsqflow init`: the config with the most effort that fits this machine and one night."""

from enum import StrEnum
from pathlib import Path

from gsqflow.commands.choosing import NIGHT_SECONDS, ORIGIN, Candidate, best_fitting, require_a_size
from gsqflow.commands.plan import duration
from gsqflow.config.defaults import Values
from gsqflow.config.loading import read_values, validated, with_changes
from gsqflow.config.text import SELF, SELF_CHAT
from gsqflow.config.values import GROUP_SIZES
from gsqflow.config.writing import write_values
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, HF, MLX
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.engines import split_problem, vllm_refusals
from gsqflow.planning.resolve.implied import ModelFacts


class Engine(StrEnum):
    LLAMA_CPP = "llama.cpp"
    VLLM = "vllm"
    MLX = "mlx"


EXPORTS_FOR = {Engine.LLAMA_CPP: GGUF, Engine.VLLM: HF, Engine.MLX: MLX}


def write_config(file: Path, typed: Values, engine: Engine | None, gpus: int) -> Candidate:
    """Write the config, into which what was `typed` goes as it is.

    `engine` is to run the result, and vLLM splits each layer over so many `gpus`.
    """
    if gpus > 1 and engine != Engine.VLLM:
        raise GsqflowError("--tensor-parallel-size goes with `--for vllm`.")
    if file.exists():
        raise GsqflowError(f"{file} exists already. Name another with --file.")
    require_a_size(typed)
    stated = validated(typed, ORIGIN)
    typed = for_engine(typed, engine, gpus)
    machine = Machine.here(stated)
    if machine.on_gpu and machine.gpu_memory and not stated.hardware.gpu_memory:
        memory = f"{machine.gpu_memory // 10**8 / 10:g}GB"
        typed = with_changes(typed, {"hardware": {"gpu_memory": memory}})
    source = SELF_CHAT if ModelFacts.of(stated, stated.revision).is_for_chat else SELF
    trial = {"data": {"source": source}}
    efforts: list[Values] = [
        {"effort": "standard"},
        {"effort": "quick"},
        trial,
        {"effort": "draft"},
    ]
    chosen = best_fitting(efforts[:1] if stated.effort else efforts, typed, NIGHT_SECONDS)
    write_values(file, chosen.values, f"Projected to take {duration(chosen.seconds)}.")
    return chosen


def for_engine(typed: Values, engine: Engine | None, gpus: int = 1) -> Values:
    """Add what an engine needs. With none named, a size implies GGUF."""
    if engine is None:
        return typed
    export, stated = EXPORTS_FOR[engine].name, validated(read_values([], typed), ORIGIN)
    if "export" in stated.model_fields_set and export not in stated.export:
        raise GsqflowError(f"--for {engine} needs `{export}` in `export`.")
    typed = with_changes({"export": export}, typed)
    return _for_vllm(typed, gpus) if engine == Engine.VLLM else typed


def _for_vllm(typed: Values, gpus: int) -> Values:
    """Take smaller groups only where the usual ones don't divide the rows, or their parts."""
    for values in (typed, with_changes({"quant": {"group_size": GROUP_SIZES[0]}}, typed)):
        try:
            plan = Candidate.of(read_values([], values)).plan
        except GsqflowError:
            if values is typed:  # any fault but that of the groups comes up again
                continue
            raise
        if not (problems := [*vllm_refusals(plan), *filter(None, [split_problem(plan, gpus)])]):
            return values
    raise GsqflowError("\n  ".join(["No config suits vLLM:", *problems]))
