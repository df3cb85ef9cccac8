"""A transformers model without weights, into which parts are loaded on demand.

All use of transformers' private loading functions is in this module.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.initialization import no_init_weights
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.logging import disable_progress_bar

from gsqflow.errors import GsqflowError
from gsqflow.kernels.cpu_linear import speed_up_linears
from gsqflow.models.checkpoint import Checkpoint


class Skeleton:
    def __init__(self, folder: Path, device: torch.device) -> None:
        started = time.monotonic()
        disable_progress_bar()
        self.checkpoint = Checkpoint(folder)
        self._device = device
        self.model = _build(folder, device)
        self._names = self.model.state_dict()
        self._mapping = get_model_conversion_mapping(self.model)
        renamings = [rule for rule in self._mapping if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._mapping if isinstance(rule, WeightConverter)]

        self._targets: dict[str, str] = {}  # checkpoint key -> the model's name for it
        self.source_keys: dict[str, str] = {}  # the reverse, for tensors that load unconverted
        prefix = self.model.base_model_prefix
        for key in self.checkpoint.keys:
            name, converter = rename_source_key(key, renamings, converters, prefix, self._names)
            if name not in self._names and key in self._names:
                name, converter = key, None
            if name in self._names:
                self._targets[key] = name
                if converter is None:
                    self.source_keys[name] = key
        self.loading_seconds = time.monotonic() - started

    @contextmanager
    def loaded(self, wanted: Callable[[str], bool]) -> Iterator[None]:
        """Hold the tensors whose names are `wanted` in memory, in float32."""
        started = time.monotonic()
        empty = {
            name: parameter
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if parameter.is_meta and wanted(name)
        }
        try:
            self._load(
                lambda name: name in empty or (wanted(name) and not self._names[name].is_meta)
            )
            for name in empty:
                self._finish(name)
            self.loading_seconds += time.monotonic() - started
            yield
        finally:
            for name, parameter in empty.items():
                self._assign(name, parameter)

    def _load(self, wanted: Callable[[str], bool]) -> None:
        tensors = {
            key: self.checkpoint.read(key) for key, name in self._targets.items() if wanted(name)
        }
        settings = LoadStateDictConfig(
            device_map={"": self._device}, dtype=torch.float32, weight_mapping=self._mapping
        )
        report, _ = convert_and_load_state_dict_in_model(self.model, tensors, settings)
        for name, stored, expected in sorted(report.mismatched_keys):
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
            self._assign(name, self.model.get_parameter(twin))
        self.model.get_parameter(name).requires_grad_(False)

    def _assign(self, name: str, parameter: nn.Parameter) -> None:
        module, _, leaf = name.rpartition(".")
        setattr(self.model.get_submodule(module), leaf, parameter)


def _build(folder: Path, device: torch.device) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Under torch.device("meta") the rotary buffers, which no checkpoint holds, would be lost.
        with init_empty_weights(include_buffers=False), no_init_weights():
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise GsqflowError(
            f"transformers can't build {folder} as a causal language model: {reason}"
        ) from error
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    if device.type == "cpu":
        speed_up_linears(model)
    return model.eval()
