"""Score the exported files against the original model, and let both go on with a few prompts."""

import logging

from torch import Tensor

from gsqflow.evaluation.scoring import score
from gsqflow.files import write_json
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.adapter import BlockModel
from gsqflow.models.generation import complete, fits_in_memory
from gsqflow.models.tokenizer import load_tokenizer
from gsqflow.pipeline.estimates import MOST_SAMPLED_WEIGHTS
from gsqflow.store.layout import SAMPLES
from gsqflow.tensor_files import TOKENS

logger = logging.getLogger("gsqflow.evaluate")

METRICS_FORMAT = SAMPLES_FORMAT = 1
OPENINGS, OPENING_TOKENS, SAMPLE_TOKENS = 3, 16, 32


def run(job: JobIO) -> Metrics:
    windows = job.load("tokens", TOKENS)["tokens"].long()
    models = {"original": job.model(), "quantized": job.exported_model()}
    scores = score(models["quantized"], models["original"], windows, job.report)
    if job.start_file:
        start = score(job.model(checkpoint=job.start_file), models["original"], windows, job.report)
        scores |= {f"start_{name}": start[name] for name in ("perplexity", "kl")}
    text = {"text": job.settings["text"], "windows": len(windows), "length": windows.shape[1]}
    metrics = scores | text | job.record("export").metrics
    write_json(job.folder / "metrics.json", {"format": METRICS_FORMAT} | metrics)
    write_json(job.folder / SAMPLES, {"format": SAMPLES_FORMAT} | samples(job, models, windows))
    return metrics


def samples(job: JobIO, models: dict[str, BlockModel], windows: Tensor) -> Metrics:
    large = models["original"].checkpoint.weight_count() > MOST_SAMPLED_WEIGHTS
    if (large and job.device.type == "cpu") or not fits_in_memory(models["original"]):
        return {"samples": [], "left_out": "the model is too large to hold whole"}
    tokenizer = load_tokenizer(job.spec.model.folder, job.config.trust_remote_code)
    spread = windows[:: max(1, len(windows) // OPENINGS)][:OPENINGS]
    prompts = [tokenizer(prompt).input_ids for prompt in job.config.eval.prompts]
    prompts = prompts or spread[:, :OPENING_TOKENS].tolist()
    rows = [{"prompt": tokenizer.decode(prompt, skip_special_tokens=True)} for prompt in prompts]
    try:
        for name, model in models.items():
            with model.runnable(resident=True) as whole:
                for row, prompt in zip(rows, prompts, strict=True):
                    row[name] = complete(whole, tokenizer, prompt, SAMPLE_TOKENS)
    # A model's own code may fail in any way, and that must not cost the scores.
    except Exception as error:
        logger.info("Generating samples failed", exc_info=True)
        return {"samples": [], "left_out": f"generating failed with {type(error).__name__}"}
    return {"samples": rows}
