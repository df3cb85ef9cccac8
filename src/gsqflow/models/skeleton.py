"""A transformers model without weights, into which parts are loaded on demand.

All use of transformers' private loading functions is in this module.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.logging import disable_progress_bar

from gsqflow.errors import GsqflowError
from gsqflow.models.building import build_empty, replace_transposed_linears
from gsqflow.models.cpu_linear import speed_up_linears
from gsqflow.models.eager_attention import bound_eager_attention
from gsqflow.models.experts.layout import BIAS
from gsqflow.models.experts.routed import Experts, find_experts
from gsqflow.models.experts.routing import DOWN, GATE_UP, UP
from gsqflow.models.patching import set_parameter, with_parameters
from gsqflow.models.sources.checkpoint import Checkpoint

_EXPERT_LINEAR = re.compile(r"(?P<module>.*)\.(?P<expert>\d+)\.(?P<projection>\w+)\.weight")
# The conversions that merely stack experts' linears, as (operation, dimension).
_MERGING = ("MergeModulelist", 0)
_STACKING = {GATE_UP: [_MERGING, ("Concatenate", 1)], UP: [_MERGING], DOWN: [_MERGING]}


def no_dispatch() -> AbstractContextManager[Any]:
    """Have `from_pretrained` leave a partly empty model as it is, and not ready it for running."""
    return patch("transformers.modeling_utils.accelerate_dispatch")


def compile_renamings(family: str) -> None:
    """Have transformers build its table of all families' keys now, and not in each forked job."""
    get_checkpoint_conversion_mapping(family)


class Skeleton:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        trust_remote_code: bool = False,
        all_towers: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Build the model on the meta device. `checkpoint` stands in for the folder's weights."""
        started = time.monotonic()
        disable_progress_bar()
        self.checkpoint = checkpoint or Checkpoint.of_model(folder)
        self._device = device
        self.model = build_empty(folder, trust_remote_code, all_towers)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        transposed = replace_transposed_linears(self.model)
        if device.type == "cpu":
            speed_up_linears(self.model)
        bound_eager_attention(self.model)
        self.experts = find_experts(self.model, self.checkpoint, device)

        self._names = self.model.state_dict()
        self._mapping = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in self._mapping if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self._mapping if isinstance(rule, WeightConverter)]
        self._targets: dict[str, str] = {}  # checkpoint key -> the model's name for it
        self.source_keys: dict[str, str] = {}  # the reverse, for tensors that load unconverted
        for key in self.checkpoint.keys:
            self._route(key)
        for name in transposed & self.source_keys.keys():
            self.checkpoint.mark_transposed(self.source_keys[name])
        self.loading_seconds = time.monotonic() - started

    def loadable_keys(self, wanted: Callable[[str], bool] = bool) -> list[str]:
        """Return the checkpoint's keys for the `wanted` names, other than for experts."""
        return [key for key, name in self._targets.items() if wanted(name)]

    def meta_as_zeros(self, names: Iterable[str]) -> AbstractContextManager[None]:
        """Give those of these parameters that are on the meta device zeros that take no memory."""
        zero = torch.zeros((), device=self._device)
        named = {name: self.model.get_parameter(name) for name in names}
        zeros = {name: zero.expand(meta.shape) for name, meta in named.items() if meta.is_meta}
        return with_parameters(self.model, zeros)

    @contextmanager
    def loaded(self, wanted: Callable[[str], bool]) -> Iterator[None]:
        """Hold the tensors whose names are `wanted` in memory, in float32, except experts."""
        started = time.monotonic()
        meta = {
            name: parameter
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if parameter.is_meta and wanted(name) and name.rpartition(".")[0] not in self.experts
        }
        with with_parameters(self.model, meta):  # which empties them again
            self._load(
                lambda name: name in meta or (wanted(name) and not self._names[name].is_meta)
            )
            for name in meta:
                self._finish(name)
            self.loading_seconds += time.monotonic() - started
            yield

    def _rename(self, key: str) -> tuple[str, str | None]:
        """Return the model's name for a key, and the pattern of the converter that takes it."""
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(
            key, self._renamings, self._converters, prefix, self._names
        )
        return (key, None) if name not in self._names and key in self._names else (name, pattern)

    def _route(self, key: str) -> None:
        name, pattern = self._rename(key)
        module, _, stack = name.rpartition(".")
        experts = self.experts.get(module)
        if experts and stack in experts.projections:
            self._route_experts(key, experts, stack, pattern)
        elif name in self._names:
            self._targets[key] = name
            if pattern is None:
                self.source_keys[name] = key
                if experts and stack.endswith(BIAS):
                    experts.bias_keys[stack.removesuffix(BIAS)] = key
        # Our exports hold experts one linear at a time, even where transformers expects stacks.
        elif linear := _EXPERT_LINEAR.fullmatch(key):
            module = self._rename(f"{linear['module']}.{DOWN}")[0].rpartition(".")[0]
            if module in self.experts:
                self.experts[module].linear_keys[int(linear["expert"]), linear["projection"]] = key

    def _route_experts(self, key: str, experts: Experts, stack: str, pattern: str | None) -> None:
        """Tell `experts` what a key holds. After an unknown conversion it stays unreadable."""
        if pattern is None:
            experts.stack_keys[stack] = key
            return
        converter = next(rule for rule in self._converters if pattern in rule.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps == _STACKING[stack] and (linear := _EXPERT_LINEAR.fullmatch(key)):
            projection = experts.projections[stack][converter.source_patterns.index(pattern)]
            experts.linear_keys[int(linear["expert"]), projection] = key
        elif steps == [("Transpose", None)] and getattr(
            converter.operations[0], "check_dims", False
        ):
            experts.stack_keys[stack] = key
            if self.checkpoint.shape(key) != list(getattr(experts.module, stack).shape):
                experts.transposed.add(stack)

    def _load(self, wanted: Callable[[str], bool]) -> None:
        tensors = {
            key: self.checkpoint.read(key, device=self._device)
            for key, name in self._targets.items()
            if wanted(name)
        }
        settings = LoadStateDictConfig(
            device_map={"": self._device}, dtype=torch.float32, weight_mapping=self._mapping
        )
        report, _ = convert_and_load_state_dict_in_model(self.model, tensors, settings)
        if report.mismatched_keys:
            name, stored, expected = min(report.mismatched_keys)
            raise GsqflowError(
                f"{name} has the shape {list(stored)}, but config.json implies {list(expected)}."
            )

    def _finish(self, name: str) -> None:
        """Fill a tied parameter from its twin, and refuse one that is still empty."""
        if self.model.get_parameter(name).is_meta:
            ties = self.model.all_tied_weights_keys
            twin = (ties | {source: target for target, source in ties.items()}).get(name, name)
            if self.model.get_parameter(twin).is_meta:
                raise GsqflowError(f"The model's weight files lack {name}.")
            set_parameter(self.model, name, self.model.get_parameter(twin))
        self.model.get_parameter(name).requires_grad_(False)
