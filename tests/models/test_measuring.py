"""What `measure` and the last layer save on: rows of the head, bands of columns, and passes."""

import random

import pytest
import torch
from support.families import make_family
from support.tiny import rewrite
from transformers import AutoModelForCausalLM

from gsqflow.config.recipe import Gptq
from gsqflow.methods.allocation.sensitivity import BandHessians, Sensitivity
from gsqflow.methods.gptq.solver import Solver
from gsqflow.models.block_model import BlockModel
from gsqflow.models.likely_tokens import likely_tokens
from gsqflow.portions import column_bands
from gsqflow.training.objectives.logits import LogitError

CPU = torch.device("cpu")


def test_the_kl_among_likely_tokens_is_near_that_among_all(tmp_path):
    make_family(tmp_path, "llama", torch.float32, vocab_size=20_000, tie_word_embeddings=False)
    # As sure of itself as a trained model.
    rewrite(tmp_path, lambda tensors: tensors["lm_head.weight"].normal_(std=0.75))
    stock, model = AutoModelForCausalLM.from_pretrained(tmp_path), BlockModel(tmp_path, CPU)
    targets = torch.randn(3, 100, model.width)
    outputs = (targets + 0.1 * torch.randn_like(targets)).requires_grad_()
    expected, actual = (
        stock.lm_head(stock.model.norm(h)).log_softmax(-1) for h in (targets, outputs)
    )
    kl = (expected.exp() * (expected - actual)).sum(-1).mean()
    with model.head():
        assert len(likely_tokens(model, targets[0])) < 10_000
        ours = LogitError(model, model)(outputs, targets)
    assert ours.item() == pytest.approx(kl.item(), rel=0.05)
    gradient, true_gradient = (torch.autograd.grad(loss, outputs)[0] for loss in (ours, kl))
    assert (gradient - true_gradient).norm() < 0.1 * true_gradient.norm()


@pytest.mark.parametrize("seed", range(20))
def test_bands_cover_a_row_and_split_no_block(seed):
    source = random.Random(seed)
    width, tokens = 32 * source.randint(1, 900), source.randint(1, 20_000)
    bands = column_bands(width, tokens)
    assert sum(bands) == width and min(bands) > 0 and max(bands) < max(256, tokens // 2) + 256
    assert all(band % 256 == 0 for band in bands[:-1])


def test_a_columns_price_is_what_later_columns_of_its_band_cannot_make_up_for():
    inputs = (torch.randn(500, 8) @ torch.randn(8, 512) + torch.randn(500, 512)).double()
    hessians, sensitivity = BandHessians(512, 500, CPU, False), Sensitivity((1, 512), 500, CPU)
    hessians.add(inputs.float()[None])
    sensitivity.add(inputs.float(), torch.ones(500, 1))
    feedback = hessians.feedback("w", Solver(Gptq(damping=1e-6, order="column")))
    prices = sensitivity.sample(torch.ones(1, 512).__getitem__, feedback, 0).prices
    for column, end in ((0, 256), (200, 256), (256, 512), (500, 512)):
        later, own = inputs[:, column + 1 : end], inputs[:, column : column + 1]
        left = own - later @ torch.linalg.lstsq(later, own).solution
        assert float(prices[column]) == pytest.approx(float(left.square().sum()) / 2, rel=0.01)
