"""Finding the config with the most effort that fits a machine and a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gsqflow.commands.advice import fitting_changes, savings
from gsqflow.commands.measuring import measure_if_unknown
from gsqflow.commands.plan import gather_all, pending_seconds
from gsqflow.config.defaults import Values
from gsqflow.config.loading import validated, with_changes
from gsqflow.config.text import SELF, SELF_CHAT
from gsqflow.errors import GsqflowError
from gsqflow.planning.cost.written_text import MOST_SHARE, outgrown_share, writing_seconds
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.texts import WINDOW_COUNTS
from gsqflow.store.output import open_sweep, survey_all
from gsqflow.store.survey import FOR_A_PLAN
from gsqflow.store.verdict import Problem, problems_of
from gsqflow.store.worklist import Worklist

ORIGIN = "The command line"
# Any of these says how small to make the model.
SIZE_KEYS = ("target_size", "fit", "target_bits", "quant", "init", "variants")
NIGHT_SECONDS = 10 * 3600
GENERATING_SHARE = 0.25  # of the time, above which text is taken from the hub
HUB_SOURCE = "fineweb_edu"
HUB_TEXT = {"data": {"source": HUB_SOURCE}, "eval": {"source": "wikitext2"}}
HUB_WINDOWS = (3, 15)  # for each that a model writes, where it can't write them all
BYTES_PER_TOKEN = 4.5  # of English in JSON lines. Other text has fewer, and so more tokens
PACKED_BYTES_PER_TOKEN, PACKED_SUFFIXES = 2, (".gz", ".parquet")


@dataclass(frozen=True)
class Candidate:
    values: Values
    works: dict[str, Worklist]  # by variant

    @classmethod
    def of(cls, values: Values) -> "Candidate":
        validated(values, ORIGIN)
        works = survey_all(open_sweep([], values), FOR_A_PLAN)
        measure_if_unknown(work.plan.config for work in works.values())
        return cls(values, works)

    @property
    def first(self) -> Worklist:
        return next(iter(self.works.values()))

    @property
    def plan(self) -> Plan:
        return self.first.plan

    @cached_property
    def projections(self) -> list[dict[str, Any]]:
        """As `gsqflow plan` has them, for each variant."""
        return list(gather_all(self.works).values())

    @cached_property
    def seconds(self) -> float:
        """Those of the jobs that are still to run."""
        return pending_seconds(list(self.works.values()))

    @cached_property
    def problems(self) -> list[Problem]:
        return problems_of(self.works.values())

    @property
    def outgrown_share(self) -> float:
        return outgrown_share(self.first.pending, self.first.estimates())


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
    # Where not even the last and least of them fits, planning the others would only take long.
    least = _with_savings(efforts[-1], stated, seconds)
    if least.problems:
        advice = "These are projections. `--config 'hardware={...}'` states more memory or disk."
        problems = (problem.text for problem in least.problems)
        raise GsqflowError("\n  ".join(["No config fits this machine:", *problems]) + f"\n{advice}")
    fitting = []
    for effort in efforts[:-1]:
        candidate = _with_savings(effort, stated, seconds)
        if candidate.problems or _lacks_text(candidate.plan):
            continue
        if candidate.seconds <= seconds:
            return candidate
        fitting.append(candidate)
    return min([*fitting, least], key=lambda candidate: candidate.seconds)


def _with_savings(values: Values, stated: Values, seconds: float) -> Candidate:
    values, candidate = _with_quick_text(values, stated, seconds)
    if not candidate.problems:
        return candidate

    def changed(changes: Values) -> Candidate:
        return Candidate.of(with_changes(with_changes(values, changes), stated))

    options = savings(candidate.plan.config)
    changes = fitting_changes(candidate.problems, options, lambda each: changed(each).problems)
    return changed(changes) if changes else candidate


def _with_quick_text(values: Values, stated: Values, seconds: float) -> tuple[Values, Candidate]:
    """Take the hub's text for as much as the model would take too long to write."""
    candidate = Candidate.of(with_changes(values, stated))
    source, texts = candidate.plan.config.data.source, [HUB_TEXT]
    if candidate.outgrown_share > MOST_SHARE:
        if source in (SELF, SELF_CHAT):
            mixtures = ({source: 1, HUB_SOURCE: share} for share in HUB_WINDOWS)
            texts[:0] = (with_changes(HUB_TEXT, {"data": {"source": mix}}) for mix in mixtures)
    else:
        writing = writing_seconds(candidate.first.pending, candidate.first.estimates())
        is_slow = writing > max(3600, GENERATING_SHARE * candidate.seconds)
        # Conversations give a better model than the hub's text, so they may take longer.
        if not is_slow or (source == SELF_CHAT and candidate.seconds <= seconds):
            return values, candidate
    for text in texts:
        candidate = Candidate.of(with_changes(changed := with_changes(values, text), stated))
        if candidate.outgrown_share <= MOST_SHARE:
            break
    return changed, candidate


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
