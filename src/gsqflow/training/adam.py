"""AdamW, with all its state under names so that a checkpoint can hold it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

BETAS = (0.9, 0.99)
EPSILON = 1e-12  # the usual one exceeds the gradient of a mean loss by a single code


class Adam:
    def __init__(
        self,
        groups: Sequence[tuple[float, Mapping[str, Tensor]]],
        epsilon: float = EPSILON,
        weight_decay: float = 0.0,
    ) -> None:
        """`groups` pairs a learning rate with its parameters. Only matrices decay."""
        self.parameters = {name: tensor for _, group in groups for name, tensor in group.items()}
        self.learning_rates = {name: lr for lr, group in groups for name in group}
        settings = [
            {"params": [tensor], "weight_decay": weight_decay if tensor.ndim > 1 else 0.0}
            for tensor in self.parameters.values()
        ]
        # One tensor at a time, or a step would hold a further copy of all of them.
        self._adam = torch.optim.AdamW(settings, betas=BETAS, eps=epsilon, foreach=False)
        for parameter in self.parameters.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = moments | {"step": torch.tensor(0.0)}

    def step(self, lr_fraction: float, clip: float | None) -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), clip, foreach=False)
        for group, lr in zip(self._adam.param_groups, self.learning_rates.values(), strict=True):
            group["lr"] = lr * lr_fraction
        self._adam.step()
        self._adam.zero_grad()

    def reset(self) -> None:
        """Forget all steps so far. The parameters stay as they are."""
        for state in self._adam.state.values():
            for tensor in state.values():
                tensor.zero_()

    def tensors(self) -> dict[str, Tensor]:
        """Return the parameters and their state themselves, to read or to overwrite."""
        return self.parameters | {
            f"{name}.{part}": tensor
            for name, parameter in self.parameters.items()
            for part, tensor in self._adam.state[parameter].items()
        }
