"""Finding the config with the most effort that fits a machine and a time."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gsqflow.commands.plan import gather
from gsqflow.config.defaults import Values
from gsqflow.config.loading import validated, with_changes
from gsqflow.config.text import SELF_CHAT
from gsqflow.errors import GsqflowError
from gsqflow.jobs.server import ENVIRONMENT
from gsqflow.machine import first_gpu
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.texts import WINDOW_COUNTS
from gsqflow.store.output import open_sweep, survey_all
from gsqflow.store.survey import FOR_A_PLAN

ORIGIN = "The command line"
# Any of these says how small to make the model.
SIZE_KEYS = ("target_size", "fit", "target_bits", "quant", "init", "variants")
NIGHT_SECONDS = 10 * 3600
GENERATING_SHARE = 0.25  # of the time, above which text is taken from the hub
WRITING = ("tokenize", "converse")  # the stages in which the model writes text
HUB_TEXT = {"data": {"source": "fineweb_edu"}, "eval": {"source": "wikitext2"}}
SAVINGS: list[Values] = [
    {},
    {"gumbel": {"state": "bfloat16"}},
    {"activation_type": "int8"},
    {"distill": False},
]
BYTES_PER_TOKEN = 4.5  # of English in JSON lines. Other text has fewer, and so more tokens
PACKED_BYTES_PER_TOKEN, PACKED_SUFFIXES = 2, (".gz", ".parquet")


@dataclass(frozen=True)
class Candidate:
    values: Values
    plan: Plan  # of the first variant
    projections: list[dict[str, Any]]  # as `gsqflow plan` has them, for each variant
    seconds: float  # of the jobs that are still to run
    writing_seconds: float  # of those in which the model writes text

    @classmethod
    def of(cls, values: Values) -> "Candidate":
        validated(values, ORIGIN)
        works = survey_all(open_sweep([], values), FOR_A_PLAN).values()
        seconds: dict[str, float] = {}  # by key, since variants share results
        writing: set[str] = set()
        for work in works:
            estimates = work.estimates()
            seconds |= {job.key: estimates.seconds(job) for job in work.pending}
            writing |= {job.key for job in work.pending if job.stage in WRITING}
        plan, total = next(iter(works)).plan, sum(seconds.values())
        return cls(values, plan, list(map(gather, works)), total, sum(seconds[k] for k in writing))

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(p for each in self.projections for p in each["problems"]))


def require_a_size(values: Values) -> None:
    if not any(map(values.get, SIZE_KEYS)):
        raise GsqflowError(
            "Say how large the result may be, as in --size 3.5GB, --size 3.2bpw or "
            "--config 'fit={memory: 12GB, context: 32768}'."
        )


def best_fitting(efforts: Sequence[Values], stated: Values, seconds: float) -> Candidate:
    """Return the first of `efforts` that fits the machine and the time, or else the quickest.

    `stated` goes over each of them, and over all that is added to make it fit.
    """
    fitting = []
    for effort in efforts:
        candidate = _with_savings(effort, stated, seconds)
        if candidate.problems or (effort is not efforts[-1] and _lacks_text(candidate.plan)):
            continue
        if candidate.seconds <= seconds:
            return candidate
        fitting.append(candidate)
    if not fitting:
        advice = "These are projections. `--config 'hardware={...}'` states more memory or disk."
        raise GsqflowError(
            "\n  ".join(["No config fits this machine:", *candidate.problems]) + f"\n{advice}"
        )
    return min(fitting, key=lambda candidate: candidate.seconds)


def _with_savings(values: Values, stated: Values, seconds: float) -> Candidate:
    for saving in SAVINGS:
        values = values | saving
        candidate = Candidate.of(with_changes(values, stated))
        is_slow = candidate.writing_seconds > max(3600, GENERATING_SHARE * candidate.seconds)
        # Conversations give a better model than the hub's text, so they may take longer.
        is_chat = candidate.plan.config.data.source == SELF_CHAT
        if is_slow and not (is_chat and candidate.seconds <= seconds):
            candidate = Candidate.of(with_changes(with_changes(values, HUB_TEXT), stated))
        if not candidate.problems:
            break
    return candidate


def _lacks_text(plan: Plan) -> bool:
    """Tell by its size whether a local text is too short, which `tokenize` would refuse."""
    for text in plan.config.splits.values():
        tokens = text.length * sum(text.model_dump(include=WINDOW_COUNTS).values())
        for source in (part.source for part in text.parts if plan.spec.text_files.get(part.source)):
            available = sum(
                path.stat().st_size
                / (PACKED_BYTES_PER_TOKEN if path.suffix in PACKED_SUFFIXES else BYTES_PER_TOKEN)
                for path in plan.spec.text_paths(source)
            )
            if tokens * text.share_of(source) > available:
                return True
    return False


def measured_tflops(plan: Plan) -> float | None:
    """Return None if the config is for another machine."""
    from snakemake.utils import available_cpu_count  # late, for it takes a second

    config, on_gpu = plan.config, Machine.here(plan.config).on_gpu
    if config.slurm.model_dump(exclude_defaults=True) or (on_gpu and not first_gpu()):
        return None
    threads, width = config.threads or available_cpu_count(), plan.spec.model.shape.width
    # A GPU's projections count in bfloat16, and allow for float32 themselves.
    arguments = "cuda" if on_gpu else "cpu", config.cpu_precision, str(threads), str(width)
    # In a process of its own, since this one must not take a GPU's memory.
    command = [sys.executable, "-P", "-m", "gsqflow.jobs.speed", *arguments]
    # With a job's environment, or one busy core makes the machine seem several times as slow.
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | os.environ)
    if done.returncode:
        raise GsqflowError(f"The device's speed can't be measured. {done.stderr.strip()[-1000:]}")
    return float(f"{float(done.stdout.split()[-1]):.3g}")
