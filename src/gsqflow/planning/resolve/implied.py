"""The defaults that follow from the model, and from the files that a config names."""

import math
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Self

from gsqflow.config import defaults
from gsqflow.config.completion import completed
from gsqflow.config.defaults import Values
from gsqflow.config.loading import with_changes
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import EMBEDDING, HEAD, MULTI_TOKEN, PER_LAYER, Config
from gsqflow.config.text import Text
from gsqflow.config.values import GROUP_SIZES
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import HF, MLX, SGLANG_DENSE_HEADS, VLLM_DENSE_HEADS
from gsqflow.formats.mixes import MIXES, table_types
from gsqflow.formats.table import ROUNDED_TYPES, TRAINABLE, TYPES, UNQUANTIZED
from gsqflow.formats.widths import nominal_bits
from gsqflow.models.shape import ModelShape, multi_token_layers, read_model_config, read_shape
from gsqflow.models.sources import hub, model_files
from gsqflow.planning.resolve.named_types import named_formats, named_tables
from gsqflow.planning.resolve.padding import Candidate, best_widths, candidates
from gsqflow.planning.resolve.refined_file import file_types
from gsqflow.planning.resolve.self_chat import has_chat_template
from gsqflow.planning.resolve.table_choices import open_tables
from gsqflow.planning.resolve.train_checks import example_texts, trained_shape, trains_on_examples


@dataclass(frozen=True)
class ModelFacts:
    name: str  # as the config gives it
    folder: Path
    shape: ModelShape  # once any training is done
    has_examples: bool  # whether `train` has questions and answers, and not text
    refined: Values  # the types of the file that `init.gguf` names
    _candidates: dict[str, list[Candidate]] = field(default_factory=dict)  # by the stated config

    @classmethod
    def of(cls, stated: Config, revision: str | None) -> Self:
        """Look at the model's config.json. Downloads no weights."""
        has_examples = trains_on_examples(stated.train)
        if hub.is_hub_id(stated.model):
            folder = hub.hub_snapshot(stated.model, revision)
        elif stated.revision:
            raise GsqflowError(f"revision is for hub models, and {stated.model} is a folder.")
        else:
            folder = Path.cwd() / stated.model
            model_files.check_adapter(folder, stated.adapter)
        shape = trained_shape(read_shape(folder), stated.train)
        refined = file_types(stated, shape, folder) if stated.init_gguf else {}
        return cls(stated.model, folder, shape, has_examples, refined)

    @cached_property
    def is_for_chat(self) -> bool:
        return has_chat_template(self.name, self.folder)

    def implied(self, stated: Config) -> Values:
        return self._settings(stated) | {"rewrite": best_widths(self.paddings(stated)) or False}

    def paddings(self, stated: Config) -> list[Candidate]:
        """Return the choices of widths that a size has."""
        if not stated.chooses_types:
            return []
        if (key := stated.model_dump_json(exclude_unset=True)) not in self._candidates:
            config = completed(stated, self._settings(stated))
            self._candidates[key] = candidates(config, self.shape, self.folder)
        return self._candidates[key]

    def _settings(self, stated: Config) -> Values:
        parts = [self._windows(stated), self._shards(), self._types(stated), self._for_mlx(stated)]
        if stated.effort and self.is_for_chat:
            parts.append(defaults.CHAT_EFFORT)
        if stated.effort == "draft":
            names_text = "source" in stated.data.model_fields_set | stated.eval.model_fields_set
            parts += [defaults.DRAFT, {} if names_text else defaults.SELF_WRITTEN_DRAFT]
            parts += [defaults.WIDE_DRAFT] if self.shape.width >= defaults.WIDE_FROM else []
            parts += [defaults.DRAFT_WITH_EXPERTS] if self.shape.experts else []
        if stated.train and self.has_examples:
            parts.append(example_texts(stated, stated.train))
        return reduce(with_changes, parts, {})

    def _windows(self, stated: Config) -> Values:
        """Shorten the default windows to what the model takes."""
        effort, positions = defaults.EFFORTS.get(stated.effort or "", {}), self.shape.positions
        return {
            key: {"length": positions}
            for key in ("data", "eval")
            if positions and effort.get(key, {}).get("length", Text().length) > positions
        }

    def _shards(self) -> Values:
        if not self.shape.experts:
            return {}
        fitting = max(1, defaults.SHARD_WEIGHTS // max(1, self.shape.expert_weights))
        return {"experts": {"shards": math.ceil(self.shape.experts.count / fitting)}}

    def _for_mlx(self, stated: Config) -> Values:
        """Make the most of MLX's format, unless another export has to hold the same codes."""
        if stated.sole_export != MLX.name:
            return {}
        widths = [inputs for kind in self.shape.kinds for _, inputs in kind.values()]
        widths += [inputs for _, inputs in self.shape.expert_linears.values()]
        usual = Quant().group_within(0)
        size = GROUP_SIZES[0] if math.gcd(self.shape.width, *widths) % usual else usual
        values: Values = {"quant": {"scales": "affine", "group_size": size}}
        if stated.is_sized:
            is_free = "group_size" not in stated.quant.model_fields_set
            return values | {"probe": {"group_sizes": list(GROUP_SIZES) if is_free else []}}
        bits = math.ceil(nominal_bits(stated.quant.bits))
        tables = () if stated.include else open_tables(stated, self.shape)
        return values | {name: max(bits, defaults.LEAST_TABLE_BITS[name]) for name in tables}

    def _types(self, stated: Config) -> Values:
        names = open_tables(stated, self.shape)
        if stated.init_gguf and self.refined:
            tables = {name: self.refined.get(name) for name in names}
            return {"formats": self.refined["formats"]} | tables
        tables = _usual_tables(stated)
        tables[PER_LAYER] = tables.get(HEAD if self.shape.tied else EMBEDDING)  # as llama-quantize
        has_dense_head = self.shape.text_family in (*VLLM_DENSE_HEADS, *SGLANG_DENSE_HEADS)
        if has_dense_head and stated.is_sized and _exports_hf(stated):
            tables[HEAD] = "bf16"
        tables |= named_tables(stated, self.shape)
        values: Values = {name: tables.get(name) for name in names}
        if formats := named_formats(stated, self.shape):
            values["formats"] = formats
        if multi_token_layers(read_model_config(self.folder)):
            values[MULTI_TOKEN] = _usual_multi_token(stated)
        return values


def _exports_hf(stated: Config) -> bool:
    return "export" in stated.model_fields_set and HF.name in stated.export


def _usual_tables(stated: Config) -> dict[str, str | None]:
    """Return the types that the embedding and the head take beside `quant.format`."""
    name = stated.quant.format
    if name in UNQUANTIZED:
        return {EMBEDDING: name, HEAD: name}
    # `include` lists all that is to be quantized, and an hf export can't hold these types.
    if name in MIXES or (name in TRAINABLE and not stated.include and not _exports_hf(stated)):
        return dict(zip((EMBEDDING, HEAD), table_types(str(name)), strict=True))
    return {}


def _usual_multi_token(stated: Config) -> str | None:
    """Return the type that blocks for further tokens take beside `quant.format`."""
    if any("mtp" in pattern for pattern in stated.exclude):
        return "bf16"
    name = MIXES[mix].base if (mix := str(stated.quant.format)) in MIXES else mix
    if name not in TYPES or (stated.include and mix not in MIXES):
        return None
    if not name.startswith(("iq1", "iq2", "iq3")):  # which are the codebooks
        return name
    bits = TYPES[name].bits_per_weight
    return next(each for each in ROUNDED_TYPES if TYPES[each].bits_per_weight >= bits)
