"""The stages ahead of the first layer."""

import math

from gsqflow.config.schema import Include
from gsqflow.config.text import SELF, Reading, Source, Text
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.result_files import CONVERSATIONS, TOKENS
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import LAYER_INPUTS, KeyedValues, Stage, never

# For each generated token: launching a block's kernels, and reading weights and cache from memory.
SECONDS_PER_BLOCK, MEMORY_SPEED = 3e-4, {"cpu": 2e10, "cuda": 8e11}
UPLOAD_SPEED = 4e9  # of the blocks that don't fit, from the page cache
MOST_GENERATED_ROWS = 256
BFLOAT16_KL = "bfloat16_kl"  # among preflight's metrics, if its processor computes in that type
MOST_BFLOAT16_KL = 0.005


class PreflightSettings(Settings):
    model: str
    # These are keyed so that the plan is checked against the model again when they change.
    group_sizes: dict[str, int | str]
    include: list[Include] = []
    exclude: list[str] = []
    staged: list[int] = []
    allocated: list[str] = []
    trust_remote_code: bool = False
    gguf: str | None = None
    tasks: dict[str, list[str]] = {}
    exports_gguf: bool = False
    tables: bool = False  # whether the embedding or the head has a say in the plan
    changed: str | None = None  # a digest of what the run replaces in a converter's file


def suits_bfloat16(preflight_metrics: KeyedValues) -> bool:
    return bool(preflight_metrics.get(BFLOAT16_KL, 0) <= MOST_BFLOAT16_KL)


def _preflight_cost(load: Workload) -> Cost:
    memory = max(load.table_bytes, 10 * load.head_weights) + 8 * load.held
    return Cost(memory=memory, traffic=load.sizes.base_model_bytes)


PREFLIGHT = Stage(
    name="preflight",
    version=1,
    settings=PreflightSettings,
    inputs=("match",),
    folders="preflight",
    cost=_preflight_cost,
    uses_gpu=never,
)


class TextPart(Reading):
    source: str | None = None  # a preset or a hub id
    files: list[tuple[str | None, str]] = []  # each one's format or name, and its digest
    weight: float = 1.0


class TokenizeSettings(Settings):
    split: str
    model: str
    seed: int
    length: int
    sequences: int = 0
    held_out: int = 0
    own_held_out: int = 0  # of distillation's text; its `held_out` windows are calibration's
    windows: int = 0
    # Generated text and one plain file have a short form. Anything else has `parts`.
    source: str | None = None
    kind: str | None = None
    text_field: str | None = None
    parts: list[TextPart] = []
    template: str | None = None
    aligned: bool = False  # whether windows start where conversations do

    def text(self, names: list[str]) -> Text:
        """Return how to read the sources of these names, which keys know only by contents."""
        if self.kind == SELF:
            return Text(source=SELF, length=self.length)
        # The short form says "text" also where the column is to be found, as that one is first.
        column = None if self.text_field == "text" else self.text_field
        parts = [
            Source(**part.model_dump(exclude={"files"}) | {"source": name})
            for name, part in zip(names, self.parts or [TextPart(text_field=column)], strict=True)
        ]
        return Text(source=parts, length=self.length)


def _generated_share(values: KeyedValues) -> float:
    parts = values.get("parts") or [{"source": values.get("kind"), "weight": 1}]
    own = sum(part["weight"] for part in parts if part["source"] == SELF)
    return float(own / sum(part["weight"] for part in parts))


def _generates(values: KeyedValues) -> bool:
    return _generated_share(values) > 0


def _tokenize_cost(load: Workload) -> Cost:
    values = load.settings
    if not _generates(values):
        return Cost(memory=32 * load.tokens, waiting_seconds=load.tokens / 1e6)
    windows = sum(values.get(name, 0) for name in ("sequences", "held_out", "windows"))
    return generation_cost(load, math.ceil(windows * _generated_share(values)), values["length"])


def generation_cost(load: Workload, windows: int, length: int) -> Cost:
    sizes, linears = load.sizes, load.shape.linears(load.sizes.largest_layer)
    keys = linears.get("self_attn.k_proj", (load.shape.width,))[0]
    window = (4 if load.on_gpu else 8) * load.shape.layers * keys * length
    batch = max(1, min(windows, MOST_GENERATED_ROWS, load.portions.cache // window))
    least, held, missing = load.resident(batch * window)
    read = held / (1 if load.on_gpu else 2) + batch * window / 2
    step = SECONDS_PER_BLOCK * load.shape.layers + read / MEMORY_SPEED[load.device]
    return Cost(
        memory=least + held * (not load.on_gpu),
        spare_memory=held,
        host_memory=2 * sizes.table_weights,
        operations=load.model_operations * windows * length,
        traffic=sizes.base_model_bytes,
        waiting_seconds=math.ceil(windows / batch) * length * (step + missing / UPLOAD_SPEED),
    )


class ConverseSettings(Settings):
    split: str
    model: str
    template: str | None
    seed: int
    windows: int
    length: int
    prompts: str | None = None  # the digest of the user's
    served_as: str | None = None  # the model's name on a server, whose address may change


def _converses_here(values: KeyedValues) -> bool:
    return "served_as" not in values


def _converse_cost(load: Workload) -> Cost:
    # Short conversations share a window, and each waits for its batch's longest.
    cost = generation_cost(load, 2 * load.settings["windows"], load.settings["length"])
    return cost if _converses_here(load.settings) else Cost(waiting_seconds=cost.waiting_seconds)


CONVERSE = Stage(
    name="converse",
    version=1,
    settings=ConverseSettings,
    inputs=(),
    folders="conversations/*",
    cost=_converse_cost,
    files=(CONVERSATIONS,),
    uses_gpu=_converses_here,
    resumes=True,
    reads_text=True,
    to_save_memory="Name a `self_chat.server`, or another `source`.",
)
TOKENIZE = Stage(
    name="tokenize",
    version=1,
    settings=TokenizeSettings,
    inputs=("calibration", "evaluation", "texts", "conversations", "examples"),
    folders="tokens/*",
    cost=_tokenize_cost,
    files=(TOKENS,),
    uses_gpu=_generates,
    reads_text=True,
    to_save_memory="Name a `data.source` and an `eval.source`, so that no text is generated.",
)


class CaptureSettings(Settings):
    gguf: str | None = None  # the digest of a file that is refined
    in_int8: bool = False  # all later activations are stored as these are


def _capture_cost(load: Workload) -> Cost:
    streams, stored = 1 + bool(load.job.inputs("tables")), 2 * load.sizes.table_weights
    return Cost(
        memory=max(load.table_bytes, 10 * load.head_weights * (streams - 1)) + 12 * load.tokens,
        host_memory=stored,
        traffic=streams * (load.stream_bytes + stored),
    )


CAPTURE = Stage(
    name="capture",
    version=1,
    settings=CaptureSettings,
    inputs=("tokens", "tables"),
    folders="capture",
    cost=_capture_cost,
    output=LAYER_INPUTS,
)
