"""`gsqflow quantize`: the config that it keeps in the output folder, and what it says at the end.

What is typed goes over that file, and all else in the file stays. A value that the command chose
by itself is chosen anew only when the effort, the time or the device changes.
"""

import math
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from gsqflow import display
from gsqflow.commands.choosing import (
    NIGHT_SECONDS,
    ORIGIN,
    Candidate,
    best_fitting,
    require_a_size,
)
from gsqflow.commands.plan import duration, show_all
from gsqflow.config.defaults import EFFORTS, Values
from gsqflow.config.loading import read_values, validated, with_changes
from gsqflow.config.pins import describe, differing
from gsqflow.config.writing import as_read, write_values
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, MLX, exports_of
from gsqflow.files import write_json
from gsqflow.store.layout import Layout, is_sweep
from gsqflow.store.manifest import read_manifest, require_manifest
from gsqflow.store.output import exclusive, open_sweep
from gsqflow.store.records import read_as

FORMAT = 1
CONFIG_NAME = "gsqflow.yaml"
HEADING = "Your edits stay. `gsqflow quantize` changes only the keys that its arguments bear on."
DEVICE_KEYS = ("device", "threads", "cpu_precision", "slurm")
_PART_OF_A_TIME = r"(\d{1,6}(?:\.\d+)?) ?(d|h|min|m|s) ?"
_SECONDS = {"d": 24 * 3600, "h": 3600, "min": 60, "m": 60, "s": 1}


class Choice(BaseModel):
    """What the command last put into the config by itself, and for which `--time`."""

    format: int = FORMAT
    seconds: float | None = None
    chosen: Values = {}


@dataclass(frozen=True)
class Prepared:
    file: Path
    earlier: Values  # the config before this command
    candidate: Candidate
    choice: Choice

    def save(self) -> None:
        layout, values = Layout(self.file.parent), as_read(self.candidate.values)
        if self.file.exists() and values == self.earlier and self.choice == _last_choice(layout):
            return
        with exclusive(layout):
            write_values(self.file, values, HEADING)
            write_json(layout.choice, self.choice.model_dump())

    def describe(self) -> str:
        line = f"The config is in {self.file}."
        changes = differing(as_read(self.candidate.values), self.earlier) if self.earlier else {}
        return f"{line} It now has {describe(changes)}." if changes else line


def parse_time(text: str) -> float:
    text = text.strip().lower()
    parts = re.findall(_PART_OF_A_TIME, text) if re.fullmatch(f"({_PART_OF_A_TIME})+", text) else []
    if not (seconds := sum(float(number) * _SECONDS[unit] for number, unit in parts)):
        raise GsqflowError(f"--time takes a time such as 45m, 8h, 1h30m or 2d; got {text!r:.80}.")
    return seconds


def prepare(typed: Values, seconds: float | None) -> Prepared:
    """Settle the config for what was typed. Writes nothing, and downloads no weights."""
    layout = Layout(validated(read_values([], typed), ORIGIN).output_folder)
    file, last = layout.root / CONFIG_NAME, _last_choice(layout)
    earlier = _earlier_values(file, layout)
    _check_model(earlier, typed, layout)
    typed = as_read(typed | {"output": typed.get("output") or str(layout.root)})
    values = _merged(earlier, typed)
    require_a_size(values)

    def is_changed(*keys: str) -> bool:
        return any(values.get(key) != earlier.get(key) for key in keys)

    if earlier and seconds in (None, last.seconds) and not is_changed("effort", *DEVICE_KEYS):
        candidate = Candidate.of(values)
        still_fits = not candidate.problems and candidate.seconds <= (seconds or math.inf)
        if values == earlier or still_fits:
            choice = Choice(seconds=last.seconds, chosen=differing(last.chosen, typed))
            return Prepared(file, earlier, candidate, choice)

    stated = _merged(differing(earlier, last.chosen), typed)
    if "effort" in typed or (earlier and not seconds):
        efforts = [values.get("effort")]
    else:
        efforts = list(reversed(EFFORTS)) if seconds else ["draft"]
    stated.pop("effort", None)
    candidate = _chosen(efforts, stated, seconds)
    choice = Choice(seconds=seconds, chosen=differing(as_read(candidate.values), stated))
    return Prepared(file, earlier, candidate, choice)


def _chosen(efforts: list[str | None], stated: Values, seconds: float | None) -> Candidate:
    presets: list[Values] = [{"effort": effort} for effort in efforts]
    candidate = best_fitting(presets, stated, seconds or NIGHT_SECONDS)
    if seconds and candidate.first.estimates().machine.speed_source == "guessed":
        display.warn(
            "The speed of the run's machine can't be measured here. State it with "
            "--config 'hardware={tflops: N}', or --time goes by a guess."
        )
    if seconds and candidate.seconds > seconds:
        effort = candidate.values["effort"]
        what = "Even a draft" if effort == "draft" else f"`effort: {effort}`"
        raise GsqflowError(
            f"{what} is projected to take {duration(candidate.seconds)}, and --time allows "
            f"{duration(seconds)}. Give it more time, or leave out --time to run it anyway."
        )
    return candidate


def _last_choice(layout: Layout) -> Choice:
    return read_as(Choice, layout.choice, FORMAT) or Choice()


def _earlier_values(file: Path, layout: Layout) -> Values:
    """An output that `gsqflow run` began goes on too, and isn't replaced by a draft."""
    if file.exists():
        return as_read(read_values([file], None))
    if layout.choice.exists():
        return {}
    if is_sweep(layout.root):  # whose variants' manifests don't hold the whole config
        raise GsqflowError(
            f"{layout.root} holds a sweep that `gsqflow run` began. Go on with that command, copy "
            f"its config to {file}, or choose another folder with --output."
        )
    manifest = read_manifest(layout)
    return as_read(manifest.stated) if manifest else {}


def _check_model(earlier: Values, typed: Values, layout: Layout) -> None:
    names = [str(values["model"]) for values in (earlier, typed) if values.get("model")]
    paths = [validated({"model": name}, ORIGIN).model for name in names]
    # A folder that has moved, or that is named from elsewhere, can't be told from another.
    is_lost = Path(paths[-1]).exists() and not Path(paths[0]).exists()
    is_moved = is_lost and Path(paths[0]).name == Path(paths[-1]).name
    if len({Path(path).resolve() for path in paths}) > 1 and not is_moved:
        raise GsqflowError(
            f"{layout.root} is the output of {names[0]}, and not of {names[-1]}. Choose another "
            "folder with --output."
        )


def _merged(values: Values, typed: Values) -> Values:
    return as_read(read_values([], with_changes(values, typed)))


def show_plan(prepared: Prepared, is_dry_run: bool) -> None:
    candidate, console = prepared.candidate, display.console()
    if not (candidate.seconds or is_dry_run):
        return
    quiet = {} if is_dry_run else {"notice": None}  # a run gives its own
    show_all([projection | quiet for projection in candidate.projections])
    console.print()
    if effort := candidate.plan.config.effort:
        console.print(
            f"The run has `effort: {effort}`, and takes about {duration(candidate.seconds)}."
        )


def show_next_steps(prepared: Prepared) -> None:
    """Say how to chat with the result, and how to get a better one."""
    console, config = display.console(), prepared.candidate.plan.config
    console.print("\nTo chat with the model:")
    for variant in open_sweep([], prepared.candidate.values).configs.values():
        for line in _chat_commands(Layout(variant.output_folder)):
            console.print(f"  {line}")
    if GGUF.name in config.export and not shutil.which("llama-server"):
        console.print("These programs come with llama.cpp: https://github.com/ggml-org/llama.cpp")
    _show_better(config.model, str(prepared.file.parent), config.effort or "draft")


def _show_better(model: str, output: str, effort: str) -> None:
    if not (higher := list(EFFORTS)[list(EFFORTS).index(effort) + 1 :]):
        return
    command, cost = shlex.join(["gsqflow", "quantize", model, "--output", output]), ""
    with suppress(GsqflowError):  # that command will say why it doesn't fit
        better = prepare({"model": model, "output": output, "effort": higher[0]}, None)
        cost = f"  # about {duration(better.candidate.seconds)}"
    display.console().print(
        "For a better model of this size, give it more effort, or the time that you have. This "
        f"one stays until it is beaten.\n  {command} --config effort={higher[0]}{cost}\n"
        f"  {command} --time 8h"
    )


def _chat_commands(layout: Layout) -> list[str]:
    manifest = require_manifest(layout)
    if MLX.name in manifest.config.export:
        return [MLX.command.format(path=shlex.quote(str(layout.root / MLX.path)))]
    if GGUF.name not in manifest.config.export:
        path = str(layout.root / exports_of(manifest.config.export)[0].path)
        return [f"model = gsqflow.load({path!r})  # in Python"]
    flags = ["--model", str(layout.root / GGUF.path)]
    if fit := manifest.config.fit:  # or llama.cpp would take the model's whole context
        flags += ["--ctx-size", str(fit.context)]
    return [
        f"llama-cli {shlex.join(flags)}",
        f"llama-server {shlex.join(flags)}  # then open http://localhost:8080",
    ]
