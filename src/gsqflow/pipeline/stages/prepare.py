"""The stages ahead of the first layer."""

from gsqflow.config.schema import Include
from gsqflow.config.text import SELF, Reading, Source, Text
from gsqflow.pipeline.result_files import TOKENS
from gsqflow.pipeline.settings import Settings
from gsqflow.pipeline.stage import LAYER_INPUTS, KeyedValues, Stage, never
from gsqflow.pipeline.workload import GIB, Cost, Workload

SECONDS_PER_GENERATED_TOKEN = 0.1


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


def _preflight_cost(load: Workload) -> Cost:
    memory = 2 * (load.block_bytes + load.table_bytes)
    return Cost(memory=memory, traffic=2 * load.sizes.base_model_bytes)


PREFLIGHT = Stage(
    name="preflight",
    version=1,
    settings=PreflightSettings,
    inputs=(),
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
    windows: int = 0
    # Generated text and one plain file have a short form. Anything else has `parts`.
    source: str | None = None
    kind: str | None = None
    text_field: str | None = None
    parts: list[TextPart] = []
    template: str | None = None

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


def _generates(values: KeyedValues) -> bool:
    return values.get("kind") == SELF


def _tokenize_cost(load: Workload) -> Cost:
    sizes, values = load.sizes, load.settings
    if not _generates(values):
        return Cost(memory=64 * load.tokens, traffic=sizes.base_model_bytes)
    windows = sum(values.get(name, 0) for name in ("sequences", "held_out", "windows"))
    tokens = windows * values["length"]
    return Cost(
        memory=8 * sizes.model_weights + 2 * GIB,
        host_memory=load.generating_host_bytes,
        operations=2 * sizes.model_weights * tokens,
        traffic=sizes.base_model_bytes,
        # Generation is bound by its sequential steps, taken for about 32 windows at a time.
        waiting_seconds=SECONDS_PER_GENERATED_TOKEN * tokens / 32,
    )


TOKENIZE = Stage(
    name="tokenize",
    version=1,
    settings=TokenizeSettings,
    inputs=("calibration", "evaluation"),
    folders="tokens/*",
    cost=_tokenize_cost,
    files=(TOKENS,),
    uses_gpu=_generates,
    reads_text=True,
)


class CaptureSettings(Settings):
    gguf: str | None = None  # the digest of a file that is refined


def _capture_cost(load: Workload) -> Cost:
    return Cost(memory=load.table_bytes + 12 * load.tokens, traffic=load.stream_bytes)


CAPTURE = Stage(
    name="capture",
    version=1,
    settings=CaptureSettings,
    inputs=("tokens", "tables"),
    folders="capture",
    cost=_capture_cost,
    output=LAYER_INPUTS,
)
