"""Layers with random weights and activations, trained by the product's own objectives."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from recipes import SHAPES
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from gsqflow.activations.routed import RoutedTokens
from gsqflow.activations.sets import StateStream
from gsqflow.config.recipe import Gumbel
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import UniformGrid, Unrounded
from gsqflow.formats.weight import QuantizedWeight, storable_scales
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit
from gsqflow.methods.gsq.trainer import BlockTrainer
from gsqflow.models.block import Routing
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routing import DOWN, GATE_UP
from gsqflow.training.objectives.base import Objective, Workspace
from gsqflow.training.objectives.block import BlockObjective
from gsqflow.training.objectives.experts import ExpertObjective
from gsqflow.training.schedule import Schedule

GRID = UniformGrid(2)
MLP, NORMED_MLP, BLOCK, EXPERTS = "MLP", "MLP and its norm", "block", "experts"
EXPERT_SHARDS = 4  # as in the recipe; one of them is timed


@dataclass(frozen=True)
class Sizes:
    dense: dict[str, Any]
    sparse: dict[str, Any]
    batch: int
    length: int
    group_size: int
    warm_up: int = 3  # the first steps compile, and the third is recorded as a graph
    repeats: int = 5


_TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
FULL = Sizes(SHAPES["llama-3.1-8b"], SHAPES["qwen3-30b-a3b"], batch=64, length=4096, group_size=128)
SMALL = Sizes(
    FULL.dense | _TINY | {"intermediate_size": 32},
    FULL.sparse | _TINY | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    batch=4,
    length=16,
    group_size=32,
    warm_up=1,
    repeats=1,
)


@dataclass(frozen=True)
class Workloads:
    sizes: Sizes
    folder: Path
    device: torch.device

    @torch.no_grad()
    def prepare(self) -> None:
        torch.manual_seed(0)
        for name, values in (("dense", self.sizes.dense), ("sparse", self.sizes.sparse)):
            config = AutoConfig.for_model(**values | {"num_hidden_layers": 1, "vocab_size": 64})
            with self.device:
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(self.folder / name)

        shape = self.sizes.batch, self.sizes.length, self.sizes.dense["hidden_size"]
        inputs = StateStream.create(self.folder / "inputs", shape, torch.bfloat16, self.device)
        width, count, choices = (
            self.sizes.sparse[key] for key in ("hidden_size", "num_experts", "num_experts_per_tok")
        )
        routed = RoutedTokens.create(self.folder / "routed", inputs, width, streams_differ=False)
        for sequences in inputs.passes():
            inputs.write(sequences, self._random(len(sequences), *shape[1:]), "Noise")
            hidden = self._random(len(sequences), self.sizes.length, width)
            gates, chosen = self._random(hidden[..., 0].numel(), count).softmax(-1).topk(choices)
            routing = Routing(hidden.flatten(0, 1), chosen, gates)
            routed.write(sequences, hidden, routing, routing, "Noise")
        with self._model("dense").block(0) as block:
            inputs.transform_into(
                inputs.create_alike(self.folder / "targets"), 0, block.run, "Noise"
            )

    def weights(self, part: str) -> dict[str, Tensor]:
        if part == EXPERTS:
            experts = self._model("sparse").experts(0)
            assert experts
            return experts.read(self._shard)
        with self._model("dense").block(0) as block:
            linears = {name: linear.weight.data for name, linear in block.linears.items()}
        return {name: each for name, each in linears.items() if part == BLOCK or "mlp" in name}

    def start(self, part: str) -> tuple[dict[str, QuantizedWeight], dict[str, LinearInit]]:
        """Round to nearest, which trains at the same speed as any other start."""
        weights, starts = {}, {}
        for name, weight in self.weights(part).items():
            groups = weight.unflatten(-1, (-1, self.sizes.group_size))
            scales = storable_scales(groups.abs().amax(-1) / -GRID.low, torch.bfloat16)
            unrounded = (groups / scales.unsqueeze(-1)).flatten(-2)
            weights[name] = QuantizedWeight(GRID.nearest(unrounded).to(torch.int8), scales)
            starts[name] = LinearInit(Unrounded(unrounded.half()), GRID, 1e-4, 1e-3)
        return weights, starts

    def schedule(self, steps: int) -> Schedule:
        batch = self.sizes.batch
        return Schedule(Gumbel(steps=steps, batch=batch, scale_rate=1e-3), batch, seed=0)

    @contextmanager
    def trainer(
        self, part: str, steps: int, engine: Engine, resident: bool, compiled: bool
    ) -> Iterator[BlockTrainer]:
        (weights, starts), batch = self.start(part), self.sizes.batch
        model = self._model("sparse" if part == EXPERTS else "dense")
        with model.block(0) as block, TemporaryDirectory(dir=self.folder) as folder:
            own, room = len(engine.process_group.share(batch)), resident << 60
            workspace = Workspace(
                self.device, range(batch), batch, own, Path(folder), room, compiled
            )
            objective: Objective
            if block.experts:
                routed = RoutedTokens.open(self.folder / "routed", self.device, False, shares={})
                objective = ExpertObjective(block.experts, self._shard, routed, workspace)
            else:
                inputs, targets = (
                    StateStream(self.folder / n, self.device) for n in ("inputs", "targets")
                )
                objective = BlockObjective(block, weights, inputs, targets, {}, workspace)
            norms = {
                name: norm.data.bfloat16() for name, norm in block.norms.items() if part != MLP
            }
            yield BlockTrainer(
                QuantizedBlock(weights, norms), starts, objective, self.schedule(steps), engine
            )

    def operations(self, part: str) -> float:
        """Return those of a step's matmuls: forward, and backward to weights and to inputs."""
        tokens = self.sizes.batch * self.sizes.length
        shapes = {name: weight.shape for name, weight in self.weights(part).items()}
        if part == EXPERTS:  # nothing before them is trained, so their inputs need no gradient
            pairs = tokens * self.sizes.sparse["num_experts_per_tok"] / EXPERT_SHARDS
            return pairs * (4 * math.prod(shapes[GATE_UP][1:]) + 6 * math.prod(shapes[DOWN][1:]))
        if part == MLP:  # as for the experts: seven matmuls, where training the norm takes nine
            return tokens * 14 * next(iter(shapes.values())).numel()
        # Causal attention: two half matmuls forward, and five backward.
        attention = 7 * self.sizes.length * self.sizes.dense["hidden_size"] if part == BLOCK else 0
        return tokens * (6 * sum(shape.numel() for shape in shapes.values()) + attention)

    @property
    def _shard(self) -> range:
        return range(self.sizes.sparse["num_experts"] // EXPERT_SHARDS)

    def _model(self, name: str) -> BlockModel:
        return BlockModel(self.folder / name, self.device)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)
