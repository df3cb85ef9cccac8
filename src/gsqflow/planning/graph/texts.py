"""The stages that turn text into windows of tokens. Keys know a file by its contents alone."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

from gsqflow.config.schema import Config, split_of
from gsqflow.config.text import GENERATED, SELF, SELF_CHAT, TRAIN_EXAMPLES, Reading, Text
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.result_files import CONVERSATIONS, TOKENS
from gsqflow.planning.graph.settings import Calibration, Settings
from gsqflow.planning.graph.stage import Stage
from gsqflow.planning.resolve.spec import Spec
from gsqflow.text.files import format_of
from gsqflow.text.sources import PRESETS, location

WINDOW_COUNTS = {"sequences", "held_out", "windows"}


class ConverseSettings(Settings):
    split: str
    model: str
    template: str | None
    seed: int
    windows: int
    length: int
    prompts: str | None  # the digest of the user's
    served_as: str | None  # the model's name on a server, whose address may change


CONVERSE = Stage(
    name="converse",
    settings=ConverseSettings,
    job_names="conversations/*",
    files=(CONVERSATIONS,),
    uses_gpu=lambda settings: not settings.served_as,
    resumes=True,
    saves_each_step=True,  # since a server may stall
    reads_text=True,
)


class TextPart(Reading):
    source: str | None  # generated text, a preset or a hub id
    files: list[tuple[str | None, str]]  # each one's format or name, and its digest
    weight: float


class TokenizeSettings(Settings):
    split: str
    model: str
    template: str | None  # the digest of the chat template, if the text may go through it
    seed: int
    length: int
    sequences: int = 0
    held_out: int = 0
    own_held_out: int  # of distillation's text; its `held_out` windows are calibration's
    windows: int = 0
    parts: list[TextPart]
    is_held_out: bool = False  # whether the windows to score are calibration's held-out ones

    @property
    def generated_share(self) -> float:
        if self.is_held_out:
            return 0
        generated = sum(part.weight for part in self.parts if part.source == SELF)
        return generated / sum(part.weight for part in self.parts)


TOKENIZE = Stage(
    name="tokenize",
    settings=TokenizeSettings,
    inputs=("calibration", "evaluation", "texts", "conversations", "examples"),
    job_names="tokens/*",
    files=(TOKENS,),
    uses_gpu=lambda settings: settings.generated_share > 0,
    reads_text=True,
)


def token_jobs(spec: Spec, preflight: Job, examples: Job | None) -> dict[str, Job]:
    """Return the `tokenize` jobs by split. Each keeps clear of the text of those before it."""
    config, jobs = spec.config, dict[str, Job]()
    roles = {split_of(name): f"texts/{name}" for name in config.eval.texts}
    for split, text in config.splits.items():
        apart = ["calibration"] if split in roles else jobs  # scored texts may overlap each other
        reads = {roles.get(other, other): jobs[other] for other in apart}
        is_held_out = split == "evaluation" and _scores_held_out(config)
        if text.share_of(SELF_CHAT) and not is_held_out:
            reads["conversations"] = _converse_job(spec, split, text, preflight)
        if examples and text.share_of(TRAIN_EXAMPLES):
            reads["examples"] = examples
        settings = TokenizeSettings(
            **text.model_dump(include=WINDOW_COUNTS),
            split=split,
            model=spec.model.digest,
            template=spec.model.template_digest if _may_hold_chats(spec, text) else None,
            seed=config.seed,
            length=text.length,
            own_held_out=config.distill_held_out if split == "distillation" else 0,
            parts=text_parts(spec, text),
            is_held_out=is_held_out,
        )
        lineage = None
        if split == "distillation":
            # Other evaluation text remakes these windows, and what follows only if they differ.
            lineage = "".join(reads[r].key for r in ("calibration", "conversations") if r in reads)
        name = f"tokens/{split}"
        jobs[split] = make_job(
            TOKENIZE, settings, name=name, reads=reads, after=(preflight,), lineage=lineage
        )
    return jobs


def _scores_held_out(config: Config) -> bool:
    """Whether a draft can do without a second batch of its own text, which takes nearly as long.

    Held-out windows serve as well as new ones, as long as no training is judged by them.
    """
    data, scored = config.data, config.eval
    is_alike = (scored.parts, scored.length) == (data.parts, data.length)
    is_written = all(part.source in (SELF, SELF_CHAT) for part in data.parts)
    trains = any(recipe.gumbel.steps for recipe in config.recipes) or config.distill.steps
    # The user's prompts are split between the two texts.
    is_unseen = not (trains or config.init_gguf or config.self_chat.prompts)
    is_enough = data.held_out >= scored.windows
    return config.effort == "draft" and is_alike and is_written and is_unseen and is_enough


def calibration_of(tokens: Mapping[str, Job]) -> Calibration:
    settings = tokens["calibration"].settings
    return Calibration(**{name: getattr(settings, name) for name in Calibration.model_fields})


def hub_sources(job: Job) -> list[TextPart]:
    """Return the data sets that a job streams, for which it needs the network."""
    parts = getattr(job.settings, "parts", ())
    return [part for part in parts if not part.files and part.source not in GENERATED]


def streaming_jobs(jobs: Collection[Job]) -> list[Job]:
    """Return those that need the network. `train_data` also tries the texts of later jobs."""
    has_any = any(map(hub_sources, jobs))
    return [job for job in jobs if hub_sources(job) or (has_any and job.stage == "train_data")]


def text_parts(spec: Spec, text: Text) -> list[TextPart]:
    parts = []
    for part in spec.pinned_parts(text):
        files = [] if part.source in GENERATED else _labelled_files(spec, part.source)
        source = part.source if part.source in PRESETS or not files else None
        parts.append(TextPart(**part.model_dump(exclude={"source"}), source=source, files=files))
    return parts


def _labelled_files(spec: Spec, source: str) -> list[tuple[str | None, str]]:
    """Within a data set's folder, names decide the splits. Elsewhere only the format counts."""
    folder = Path(location(source))
    files = []
    for name in spec.text_files[source]:
        path = Path(name)
        label = str(path.relative_to(folder)) if folder in path.parents else format_of(path)
        files.append((label, spec.digest_of_file(name)))
    return files


def _may_hold_chats(spec: Spec, text: Text) -> bool:
    """Planning looks into a source's first file, and so knows all of a source that is one file."""
    sources = {part.source for part in text.parts} - {SELF}
    return any(spec.text_files.get(name) != [name] or name in spec.chats for name in sources)


def _converse_job(spec: Spec, split: str, text: Text, preflight: Job) -> Job:
    counts, chat = text.model_dump(include=WINDOW_COUNTS), spec.config.self_chat
    settings = ConverseSettings(
        split=split,
        model=spec.model.digest,
        template=spec.model.template_digest,
        seed=spec.config.seed,
        windows=sum(math.ceil(count * text.share_of(SELF_CHAT)) for count in counts.values()),
        length=text.length,
        prompts=chat.prompts and spec.digest_of_file(chat.prompts),
        served_as=chat.server.model if chat.server else None,
    )
    return make_job(CONVERSE, settings, name=f"conversations/{split}", after=(preflight,))
