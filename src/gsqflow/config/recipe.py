"""The settings that decide how a layer is quantized. defaults.py has further defaults."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, model_validator

from gsqflow import limits
from gsqflow.config import defaults
from gsqflow.config.values import (
    ROW,
    Batch,
    BitsOrFraction,
    Count,
    FormatName,
    GroupSize,
    Index,
    Location,
    OneOrTwo,
    Positive,
    Section,
    Share,
    Steps,
    bits_and_groups,
)
from gsqflow.errors import GsqflowError
from gsqflow.formats.mixes import MIXES
from gsqflow.formats.ranks import KEY_AND_VALUE, rank_for
from gsqflow.formats.table import TRAINABLE, TYPES, UNQUANTIZED, smallest_type
from gsqflow.formats.widths import Width, stored_bits

LITTLEBIT = "littlebit"


class Quant(Section):
    bits: BitsOrFraction = Field(
        3, description="Bits in a code, or `ternary`; 0.1 to 1 a weight for littlebit."
    )
    group_size: GroupSize = Field(64, description="Inputs of a row that share a scale, or `row`.")
    scales: Literal["signed", "positive", "affine"] = Field(
        "signed", description="Whether a scale may be negative. affine adds MLX's biases."
    )
    scale_type: Literal["model", "float16"] = Field("model", description="How scales are stored.")
    format: FormatName | None = Field(
        None, description="A GGUF type or mix, which sets bits and groups."
    )
    method: Literal["gsq", "littlebit"] = Field(
        "gsq", description="littlebit: binary low-rank factors."
    )
    residual: bool = Field(True, description="littlebit: a second path for what the first leaves.")
    kv_factor: Positive = Field(1.0, description="littlebit: multiplies the rank of k and v.")
    sign_gradient: Literal["smooth", "straight"] = Field(
        "smooth", description="littlebit: what stands for the gradient of a sign."
    )

    @model_validator(mode="before")
    @classmethod
    def _bits_of_format(cls, values: Any) -> Any:
        name = str(values.get("format")).lower() if isinstance(values, Mapping) else None
        name = MIXES[name].base if name in MIXES else name
        return {"bits": TYPES[name].bits, **values} if name in TRAINABLE else values

    @property
    def is_factored(self) -> bool:
        return self.method == LITTLEBIT

    @property
    def grouping(self) -> "Quant":
        """How uniform codes are grouped and scaled, with the defaults for all else."""
        return Quant(group_size=self.group_size, scales=self.scales, scale_type=self.scale_type)

    def group_within(self, inputs: int) -> int:
        """Return the weights that share a stored scale."""
        if self.format:
            return TYPES[self.format].block
        return inputs if self.group_size == ROW else int(self.group_size)

    def packed_bytes(self, rows: int, inputs: int, model_bytes: int) -> int:
        """Return those of uniform codes and their scales. `model_bytes` is of one weight."""
        scale_bytes = model_bytes if self.scale_type == "model" else 2
        scale_bytes *= 2 if self.scales == "affine" else 1
        groups = rows * inputs // self.group_within(inputs)
        return rows * inputs * stored_bits(self.bits) // 8 + groups * scale_bytes

    @property
    def paths(self) -> int:
        return 1 + self.residual

    def rank(self, linear: str, outputs: int, inputs: int) -> int:
        factor = self.kv_factor if linear.endswith(KEY_AND_VALUE) else 1.0
        return rank_for(outputs, inputs, float(self.bits), self.paths, factor)

    def gguf_type(self, inputs: int, avoid: Collection[str]) -> str:
        return self.format or smallest_type(self.bits, self.group_within(inputs), avoid)

    def with_bits(self, choice: Width) -> Self:
        """Return this scheme at some bits, which may come with a group size."""
        return self.model_copy(update=bits_and_groups(choice))

    def stored_as(self, choice: str | int) -> Self | None:
        """Return this scheme in a GGUF type or at some bits. An unquantized type has none."""
        if choice in UNQUANTIZED:
            return None
        if isinstance(choice, int) or choice not in TYPES:
            return self.with_bits(choice).model_copy(update={"format": None})
        return self.model_copy(update={"format": choice, "bits": TYPES[choice].bits})


class FileInit(Section):
    gguf: Location = Field(description="A quantized GGUF file of the model, to refine.")


Init = Annotated[
    Annotated[Literal["gptq", "rtn", "random"], Tag("one")] | Annotated[FileInit, Tag("file")],
    Discriminator(lambda value: "file" if isinstance(value, Mapping | FileInit) else "one"),
]


class Hessian(Section):
    sequences: Count = Field(128, description="The most windows to take statistics from.")
    sequential: bool = Field(
        False, description="Take each input behind the linears before it. On up to 3 bits."
    )
    weighted: bool = Field(
        True,
        validation_alias=AliasChoices("weighted", "limit_outliers"),
        description="Weigh tokens by what they do to the whole model.",
    )

    def for_job(self, available: int, sequential: bool) -> Self:
        """Return the settings of a job that has so many windows."""
        sequences = min(self.sequences, available)
        return self.model_copy(update={"sequences": sequences, "sequential": sequential})


def _reading(other_name: str, value: str) -> BeforeValidator:
    """Accept another name for a value."""
    return BeforeValidator(lambda stated: value if stated == other_name else stated)


class Gptq(Section):
    damping: Positive = Field(
        0.01, description="Added to the diagonal, as a share of its mean. 0.1 up to 3 bits."
    )
    shrinkage: Share = Field(
        0.0, description="How far the Hessian is drawn toward its diagonal. 0.4 with GGUF types."
    )
    drift_correction: Share = Field(0.5, description="How much of earlier layers' error to undo.")
    row_tiles: Count = Field(8, description="In how many turns rows make up for each other.")
    column_scales: bool = Field(
        True, description="Even out the columns. A LoRA adapter then no longer fits the export."
    )
    order: Literal["importance", "column"] = Field(
        "importance", description="The order in which columns are rounded."
    )
    scale_search: Annotated[Literal["weighted", "paper"], _reading("fitted", "weighted")] = Field(
        "weighted", description="How the scale of evenly spaced codes is chosen."
    )


class Gumbel(Section):
    steps: Steps = Field(40, description="Training steps. 0 keeps the initial codes.")
    epochs: Positive | None = Field(None, description="Passes over the windows, in place of steps.")
    hessian_steps: Steps | None = Field(
        None, description="Steps of the staged q and k phase; by default `steps`."
    )
    batch: Batch = Field(2, description="Windows in a step.")
    pool: Count | None = Field(
        None, description="Draw batches from so many windows, which are replaced in turn."
    )
    noise_batch: Count | None = Field(
        None, description="The most windows for one draw of noise; by default the batch."
    )
    logit_rate: Positive | None = Field(None, description="By default set by bits and steps.")
    scale_rate: Positive | None = Field(None, description="By default as above.")
    scale_steps: Literal["relative", "absolute"] = Field(
        "relative", description="Whether a scale's steps are in proportion to it."
    )
    decay: Literal["cosine", "linear", "constant"] = Field(
        "cosine", description="How the rates fall, to a tenth."
    )
    warmup: Index = Field(0, description="Steps in which the rates first rise.")
    clip: Positive | None = Field(None, description="The largest norm of a step's gradient.")
    kappa: tuple[Positive, Positive] = Field(
        (500.0, 1000.0), description="Logit gain, from and to."
    )
    tau: tuple[Positive, Positive] = Field((4.0, 0.5), description="Temperature, from and to.")
    logits: Literal["nearness", "paper"] = Field("nearness", description="How logits start.")
    shifts: OneOrTwo | Literal["nearest"] = Field(
        1, description="How far a uniform code of 3 or more bits may move."
    )
    ternary: Literal["three_logits", "mask_and_sign"] = Field(
        "three_logits", description="How a ternary code is trained."
    )
    loss: Annotated[Literal["normalized", "plain"], _reading("robust", "normalized")] = Field(
        "normalized", description="normalized: weigh tokens by what they do to the whole model."
    )
    train_norms: bool = Field(True, description="Train the block's norm weights too.")
    state: Literal["float32", "bfloat16"] = Field(
        "float32", description="The type of the logits and their momenta."
    )

    @model_validator(mode="before")
    @classmethod
    def _one_budget(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("epochs") is not None and "steps" in values:
            raise ValueError("give `steps` or `epochs`, not both")
        return values

    def in_steps(self, sequences: int) -> Self:
        """Return the same settings with a budget in epochs turned into steps."""
        if self.epochs is None:
            return self
        steps = math.ceil(round(self.epochs * sequences / self.batch, 9))
        if steps > limits.STEPS:
            raise GsqflowError(
                f"gumbel.epochs comes to {steps:,} steps, and {limits.STEPS:,} are the most."
            )
        return self.model_copy(update={"steps": steps, "epochs": None})

    def on_hessian(self) -> Self:
        """Return the settings of a phase that trains on a Hessian, and so on no windows."""
        steps = self.steps and (self.steps if self.hessian_steps is None else self.hessian_steps)
        unused = {"batch": 1, "loss": "plain", "train_norms": False}
        unused |= {"noise_batch": None, "pool": None}
        return self.model_copy(update={"steps": steps, "hessian_steps": None} | unused)

    @property
    def draws(self) -> int:
        """The fewest equal parts of the batch that are within `noise_batch`."""
        fewest = math.ceil(self.batch / (self.noise_batch or self.batch))
        return next(count for count in range(fewest, self.batch + 1) if self.batch % count == 0)

    def for_factors(self) -> "Gumbel":
        """Return the settings that the training of binary factors goes by, and no others."""
        used = {"steps", "batch", "pool", "decay", "warmup", "clip", "loss", "train_norms"}
        logit_rate, scale_rate = defaults.FACTOR_RATES
        return Gumbel(
            **self.model_dump(include=used),
            logit_rate=self.logit_rate or logit_rate,
            scale_rate=self.scale_rate or scale_rate,
        )

    def learning_rates(self, bits: Width, in_gguf_types: bool) -> tuple[float, float]:
        """Return the rates of the logits and of the scales, for codes of this width."""
        table = defaults.GGUF_RATES if in_gguf_types else defaults.UNIFORM_RATES
        logit_rate, scale_rate = defaults.nearest_rates(table, bits, self.steps)
        if self.scale_steps == "absolute":
            scale_rate = defaults.ABSOLUTE_SCALE_RATE
        return self.logit_rate or logit_rate, self.scale_rate or scale_rate


class Recipe(Section):
    """The settings that a layer may override."""

    quant: Quant = Quant()
    init: Init = Field("gptq", description="Where codes start.")
    phases: Literal["joint", "staged"] = Field(
        "joint", description="staged: train q and k, then v and o, then the MLP."
    )
    hessian: Hessian = Hessian()
    gptq: Gptq = Gptq()
    gumbel: Gumbel = Gumbel()

    @property
    def solves(self) -> bool:
        """Whether GPTQ finds the initial codes, as it also does for a file that is refined."""
        return self.init not in ("rtn", "random")

    @property
    def scales_columns(self) -> bool:
        """The scales change the norms, and tie linears together that staged phases solve apart."""
        can = self.init == "gptq" and self.phases == "joint" and self.gumbel.train_norms
        return can and self.gptq.column_scales
