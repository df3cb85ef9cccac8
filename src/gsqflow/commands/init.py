"""`gsqflow init`: the config with the most effort that fits this machine and one night."""

from collections.abc import Iterator
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from gsqflow.commands.plan import duration, gather
from gsqflow.config.completion import completed
from gsqflow.config.defaults import Values
from gsqflow.config.loading import validated, with_changes
from gsqflow.config.schema import Config
from gsqflow.config.text import SELF, SELF_CHAT
from gsqflow.config.values import GROUP_SIZES
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, HF
from gsqflow.gguf.names import FAMILIES
from gsqflow.models.shape import ModelShape
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.engines import split_problem, vllm_refusals
from gsqflow.planning.resolve.implied import ModelFacts
from gsqflow.store.survey import FOR_A_PLAN, survey
from gsqflow.store.worklist import Worklist

Candidate = tuple[Values, dict[str, Any]]  # a config and its plan
NIGHT_SECONDS = 10 * 3600
EFFORTS = ("standard", "quick", None)
GENERATING_SHARE = 0.25  # of the time, above which text is taken from the hub
WRITING = ("tokenize", "converse")  # the stages in which the model writes text
HUB_TEXT = {"data": {"source": "fineweb_edu"}, "eval": {"source": "wikitext2"}}
SAVINGS: list[Values] = [
    {},
    {"gumbel": {"state": "bfloat16"}},
    {"activation_type": "int8"},
    {"distill": False},
]
COMMENTS = {
    "target_size": "The whole export stays within this.",
    "export": "gguf is a file for llama.cpp, and hf a folder for vLLM and transformers.",
    "quant": "`group_size` weights share a scale. It must divide each GPU's part of a row.",
    "effort": "quick, standard or best: how much text, and how many steps.",
    "data": "The text to calibrate on. With `self` or `self_chat`, the model writes it.",
    "eval": "The text that the result is scored on.",
    "keep_hessians": "These would take most of the disk.",
    "gumbel": "How each layer is trained.",
    "activation_type": "This about halves the disk that activations take.",
    "distill": "Training the whole model at the end wouldn't fit.",
    "hardware": "What the run must fit. `gsqflow plan` checks it.",
}


class Engine(StrEnum):
    LLAMA_CPP = "llama.cpp"
    VLLM = "vllm"


def write_config(
    file: Path, wanted: Values, overrides: Values, engine: Engine | None, gpus: int
) -> dict[str, Any]:
    """Write the config, and return its plan. `overrides` go into it as they are.

    `engine` is to run the result, and vLLM splits each layer over so many `gpus`.
    """
    if gpus > 1 and engine != Engine.VLLM:
        raise GsqflowError("--tensor-parallel-size goes with `--for vllm`.")
    if file.exists():
        raise GsqflowError(f"{file} exists already. Name another with --file.")
    values, plan = _best_fitting(_candidates(wanted, overrides, engine, gpus))
    lines = [f"# Projected to take {duration(plan['seconds'])}."]
    for key, value in values.items():
        lines += [f"# {COMMENTS[key]}"] if key in COMMENTS else []
        style = None if isinstance(value, dict | list) else False
        lines.append(
            yaml.safe_dump({key: value}, default_flow_style=style, sort_keys=False).strip()
        )
    try:
        with file.open("x", encoding="utf-8") as written:
            print(*lines, sep="\n", file=written)
    except OSError as error:
        raise GsqflowError(f"Can't write {file}: {error.strerror}.") from error
    return plan


def _best_fitting(candidates: Iterator[Candidate]) -> Candidate:
    """If none is done in a night, return the quickest that fits."""
    fitting = []
    for values, plan in candidates:
        if plan["fits"] and plan["seconds"] <= NIGHT_SECONDS:
            return values, plan
        fitting += [(values, plan)] if plan["fits"] else []
    if not fitting:
        raise GsqflowError("\n  ".join(["No config fits this machine:", *plan["problems"]]))
    return min(fitting, key=lambda each: each[1]["seconds"])


def _candidates(
    wanted: Values, overrides: Values, engine: Engine | None, gpus: int
) -> Iterator[Candidate]:
    stated = validated(with_changes(wanted, overrides), "The command line")
    model, machine = ModelFacts.of(stated, stated.revision), Machine.here(stated)
    source, positions = SELF_CHAT if model.is_for_chat else SELF, model.shape.positions
    wanted = wanted | _export(engine, stated, model.shape)
    if engine == Engine.VLLM:
        wanted = _for_vllm(wanted, overrides, gpus, positions)
    sized = machine.gpu_memory if machine.on_gpu else None
    hardware = {"hardware": {"gpu_memory": f"{sized // 10**8 / 10:g}GB"}} if sized else {}
    for effort, count in product(EFFORTS, range(len(SAVINGS))):
        values = wanted | ({"effort": effort} if effort else {"keep_hessians": False})
        values |= {"data": {"source": source}}
        for saving in SAVINGS[: count + 1]:
            values = values | saving
        values = _within(with_changes(values | hardware, overrides), positions)
        plan = gather(_survey(values))
        generating = sum(row["seconds"] for row in plan["stages"] if row["stage"] in WRITING)
        # Conversations give a better model than the hub's text, so they may take longer.
        worth_it = source == SELF_CHAT and plan["seconds"] <= NIGHT_SECONDS
        if generating > max(3600, GENERATING_SHARE * plan["seconds"]) and not worth_it:
            values = with_changes(with_changes(values, HUB_TEXT), overrides)
            plan = gather(_survey(values))
        yield values, plan


def _export(engine: Engine | None, stated: Config, shape: ModelShape) -> Values:
    """With no engine named, GGUF wherever it can be written, as a size implies."""
    if engine is None:
        return {} if shape.family in FAMILIES or stated.gguf.from_converter else {"export": HF.name}
    export = HF.name if engine == Engine.VLLM else GGUF.name
    if "export" in stated.model_fields_set and export not in stated.export:
        raise GsqflowError(f"--for {engine} needs `{export}` in `export`.")
    return {"export": export}


def _for_vllm(wanted: Values, overrides: Values, gpus: int, positions: int | None) -> Values:
    """Take smaller groups only where the usual ones don't divide the rows, or their parts."""
    for values in (wanted, wanted | {"quant": {"group_size": GROUP_SIZES[0]}}):
        try:
            plan = _survey(_within(with_changes(values, overrides), positions)).plan
        except GsqflowError:
            if values is wanted:  # any fault but that of the groups comes up again
                continue
            raise
        if not (problems := [*vllm_refusals(plan), *filter(None, [split_problem(plan, gpus)])]):
            return values
    raise GsqflowError("\n  ".join(["No config suits vLLM:", *problems]))


def _within(values: Values, positions: int | None) -> Values:
    """Shorten windows that the model can't take."""
    config = completed(validated(values, "The command line"))
    long = (key for key in ("data", "eval") if positions and config.texts[key].length > positions)
    return with_changes(values, {key: {"length": positions} for key in long})


def _survey(values: Values) -> Worklist:
    return survey(validated(values, "The command line"), FOR_A_PLAN)
