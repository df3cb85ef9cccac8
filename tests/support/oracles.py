"""What stock transformers makes of an export, with none of our code."""

import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def stock_scores(export, source, windows):
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(windows, labels=windows)
        for folder in (export, source)
    )
    actual, expected = (torch.distributions.Categorical(logits=x.logits) for x in (ours, theirs))
    return {
        "perplexity": float(ours.loss.exp()),
        "base_perplexity": float(theirs.loss.exp()),
        "kl": float(torch.distributions.kl_divergence(expected, actual).mean()),
        "top1_agreement": float((actual.mode == expected.mode).float().mean()),
    }
