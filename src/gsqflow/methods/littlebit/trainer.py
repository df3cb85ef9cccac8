"""Joint training of one block's binary factors, their scales and its norm weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsqflow.formats.binary_factors import SIGNS, Factors, trainable_signs
from gsqflow.formats.block import QuantizedBlock
from gsqflow.models.block import Parameters
from gsqflow.training.adam import Adam
from gsqflow.training.objectives.base import Objective, announce, loss_terms, mean_loss
from gsqflow.training.state import TrainState
from gsqflow.training.tuning import Tuning


class FactorTrainer:
    """Trains a block. Each process takes a part of the batch, and holds all of the small state."""

    def __init__(
        self,
        sign_gradient: str,
        initial: QuantizedBlock[Factors],
        objective: Objective,
        tuning: Tuning,
    ) -> None:
        schedule, process_group = tuning.schedule, tuning.runtime.process_group
        self._initial, self._sign_gradient = initial, sign_gradient
        self._objective, self._schedule, self._process_group = objective, schedule, process_group
        tensors = initial.tensors()
        self._latents = {
            name: tensor.float().clone().requires_grad_()
            for name, tensor in tensors.items()
            if name.rpartition(".")[2] in SIGNS
        }
        # Scales and norm weights are their initial values times one plus these.
        self._scaled = {
            name: tensors[name].float() for name in tensors if name not in self._latents
        }
        self._gains = {n: torch.zeros_like(t).requires_grad_() for n, t in self._scaled.items()}
        gumbel = schedule.gumbel
        assert gumbel.logit_rate and gumbel.scale_rate
        self._adam = Adam([(gumbel.logit_rate, self._latents), (gumbel.scale_rate, self._gains)])
        self._batches = schedule.batches(process_group)
        self._device = next(iter(tensors.values())).device
        validations = torch.zeros(0, 3)  # as a Gumbel trainer's, but no loss is soft here
        self.state = TrainState(
            self._adam.tensors(), gumbel.steps, validations, self._device, process_group
        )

    def begin(self) -> None:
        announce(self._objective, self._batches[self.state.steps_done :])

    def step(self) -> None:
        batch, parameters = self._batches[self.state.steps_done], self._parameters()
        # The factors are built once, however many micro-batches there are.
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in parameters.items()}
        on_device = torch.tensor(batch, dtype=torch.long, device=self._device)
        gumbel, loss = self._schedule.gumbel, torch.zeros((), device=self._device)
        for term in loss_terms(self._objective, leaves, batch, on_device, gumbel.batch):
            term.backward()
            loss += term.detach()
        local = (torch.zeros_like(x) if x.grad is None else x.grad for x in leaves.values())
        gradients = [self._process_group.sum(gradient.contiguous()) for gradient in local]
        torch.autograd.backward(list(parameters.values()), gradients)
        self._adam.step(self._schedule.lr_fraction(self.state.steps_done), gumbel.clip)
        self.state.finish_step(self._process_group.sum(loss))

    def validate(self, sequences: Sequence[int]) -> tuple[float, float]:
        loss = mean_loss(self._objective, self.result().parameters(), sequences)
        self.state.add_validation(loss, loss)
        return loss, loss

    @torch.no_grad()
    def result(self) -> QuantizedBlock[Factors]:
        block = self._block(self._latents)
        norms = {n: block.norms[n].to(norm.dtype) for n, norm in self._initial.norms.items()}
        return QuantizedBlock(
            {name: factors.hardened() for name, factors in block.linears.items()}, norms
        )

    def _block(self, signs: dict[str, Tensor]) -> QuantizedBlock[Factors]:
        scaled = {name: value * (1 + self._gains[name]) for name, value in self._scaled.items()}
        return QuantizedBlock.from_tensors(signs | scaled)

    def _parameters(self) -> Parameters:
        signs = {n: trainable_signs(t, self._sign_gradient) for n, t in self._latents.items()}
        block = self._block(signs)
        thin = (factors.thin_parameters(name) for name, factors in block.linears.items())
        return block.norms | {name: tensor for pair in thin for name, tensor in pair.items()}
