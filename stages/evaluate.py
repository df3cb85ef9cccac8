"""Check the exported files, score them against the original, and let both answer a few prompts."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gsqflow.config.evaluation import CALIBRATION, REPLY_TOKENS
from gsqflow.device import matmul_type
from gsqflow.evaluation.engine_check import check_in_llama_cpp
from gsqflow.evaluation.gate import require_releasable
from gsqflow.evaluation.mlx_check import check_in_mlx_lm
from gsqflow.evaluation.replies import count_faults, question_tokens
from gsqflow.evaluation.scoring import score
from gsqflow.export.declarations import GGUF, MLX, Export
from gsqflow.files import write_json
from gsqflow.log import logger
from gsqflow.methods.train.rows import Encoder
from gsqflow.models.block_model import BlockModel
from gsqflow.models.generation import complete, fits_in_memory
from gsqflow.models.reasoning import read_reasoning
from gsqflow.planning.cost.final_costs import MOST_SAMPLED_WEIGHTS
from gsqflow.planning.graph.finish import EvaluateSettings
from gsqflow.planning.graph.result_files import METRICS, SAMPLES
from gsqflow.stage_io.contest import contest
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.overlap import training_overlap

METRICS_FORMAT = SAMPLES_FORMAT = 1
ENGINE_CHECKS: dict[Export, Callable[..., Metrics]] = {
    GGUF: check_in_llama_cpp,
    MLX: check_in_mlx_lm,
}
MUCH_WORSE, LEAST_WARNED_KL = 1.5, 0.01  # a text's KL over calibration's, and one that matters
SAMPLE_TOKENS, CHAT_SAMPLE_TOKENS = 32, 64
# A model without a chat template goes on from these. None ends a sentence, where it might stop.
OPENINGS = (
    "The capital of France is",
    "Plants need sunlight because",
    "def is_prime(number):",
)
QUESTIONS = (
    "What is the capital of France?",
    "Explain in two sentences why plants need sunlight.",
    "Write a Python function that tests whether a number is prime.",
)


def run(settings: EvaluateSettings, io: JobIO) -> Metrics:
    windows = io.inputs["tokens"].tokens()
    exported = {kind: io.exported_model(kind) for kind in io.exports()}
    checks, export = Metrics(), io.inputs["export"]
    first, *others = exported
    models = {"original": io.original_model(), "quantized": exported[first]}
    scoring = partial(
        score,
        original=models["original"],
        windows=windows,
        report=io.report,
        scored=io.inputs["tokens"].scored(),
        dtype=scoring_type(settings, io),
    )
    with models["quantized"].keeping_tied_table():
        for kind, path in io.exports().items():
            checks |= ENGINE_CHECKS[kind](path, exported[kind], io.folder) if kind.engine else {}
        require_releasable(
            export.metrics | checks, export.record.settings["target_size"], export.folder
        )
        scores: Metrics = scoring(models["quantized"])
    if others:
        scores["exports"] = {first.name: dict(scores)} | {
            kind.name: scoring(exported[kind]) for kind in others
        }
    scores |= training_overlap(io, windows, io.inputs["tokens"].scored())
    if io.init_gguf.file:
        baseline = scoring(io.model(checkpoint=io.init_gguf.file))
        scores |= {f"start_{name}": baseline[name] for name in ("perplexity", "kl")}
    if texts := further_scores(settings, io, models):
        scores["texts"] = texts
        warn_of_narrow_calibration({settings.text: scores} | texts)
    if settings.replies and (faults := reply_faults(settings.replies, io, models)):
        scores["replies"] = faults
    text = {"text": settings.text, "windows": len(windows), "length": windows.shape[1]}
    metrics = scores | checks | text | export.metrics
    write_json(io.folder / METRICS, {"format": METRICS_FORMAT} | metrics)
    write_json(
        io.folder / SAMPLES,
        {"format": SAMPLES_FORMAT} | samples(settings, io, models),
    )
    # Not in metrics.json, which is the same whatever the output held before.
    return metrics | contest(io, scoring, models["quantized"], scores["kl"])


def scoring_type(settings: EvaluateSettings, io: JobIO) -> torch.dtype:
    return matmul_type(io.device) if settings.precision == "auto" else torch.float32


def further_scores(
    settings: EvaluateSettings, io: JobIO, models: dict[str, BlockModel]
) -> dict[str, Metrics]:
    by_text, dtype = {}, scoring_type(settings, io)
    for name, text in zip(settings.texts, io.several("texts"), strict=True):
        rows = slice(settings.calibration.sequences if name == CALIBRATION else 0, None)
        windows, scored = text.tokens()[rows], text.scored()
        if scored is None or (scored := scored[rows]).any():
            scores = score(
                models["quantized"], models["original"], windows, io.report, None, scored, dtype
            )
            scores |= training_overlap(io, windows, scored)
            by_text[name] = scores | {"windows": len(windows), "length": windows.shape[1]}
    return by_text


def warn_of_narrow_calibration(scores: dict[str, Metrics]) -> None:
    if not (calibration := scores.get(CALIBRATION)):
        return
    for name, text in scores.items():
        margin = 2 * math.hypot(text["kl_stderr"] or 0, calibration["kl_stderr"] or 0)
        if text["kl"] > max(
            MUCH_WORSE * calibration["kl"], calibration["kl"] + margin, LEAST_WARNED_KL
        ):
            logger.warning(
                "The KL on %s is %.3g, against %.3g on held-out calibration text. If the model "
                "will meet such text, add some to `data.source`.",
                *(name, text["kl"], calibration["kl"]),
            )


def is_too_large(model: BlockModel) -> bool:
    large = model.checkpoint.weight_count() > MOST_SAMPLED_WEIGHTS
    return (large and model.device.type == "cpu") or not fits_in_memory(model)


def reply_faults(count: int, io: JobIO, models: dict[str, BlockModel]) -> Metrics:
    tokenizer = io.tokenizer()
    if not tokenizer.chat_template or is_too_large(models["original"]):
        reason = "is too large to hold whole" if tokenizer.chat_template else "has no chat template"
        logger.warning("eval.replies: no answers are generated, since the model %s.", reason)
        return {}
    try:
        faults = {
            name: count_faults(model, tokenizer, count, io.report) for name, model in models.items()
        }
    # A model's own code or template may fail in any way, and that must not cost the scores.
    except Exception as error:
        logger.warning("eval.replies: generating failed with %r.", error, exc_info=True)
        return {}
    return {"count": count, "most_tokens": REPLY_TOKENS} | faults


def sample_prompts(texts: list[str], tokenizer: Any, model: Path) -> list[list[int]]:
    if reasoning := read_reasoning(model):  # it is asked as it was trained to be
        return Encoder(tokenizer, reasoning).prompts(texts)
    if tokenizer.chat_template:
        return [question_tokens(tokenizer, text) for text in texts]
    return [tokenizer(text).input_ids for text in texts]


def samples(settings: EvaluateSettings, io: JobIO, models: dict[str, BlockModel]) -> Metrics:
    if not settings.samples:
        return {"samples": [], "left_out": "eval.samples is off"}
    if is_too_large(models["original"]):
        return {"samples": [], "left_out": "the model is too large to hold whole"}
    tokenizer = io.tokenizer()
    chat = bool(tokenizer.chat_template)
    texts, limit = (QUESTIONS, CHAT_SAMPLE_TOKENS) if chat else (OPENINGS, SAMPLE_TOKENS)
    rows = [{"prompt": text} for text in settings.prompts or texts]
    try:
        prompts = sample_prompts([row["prompt"] for row in rows], tokenizer, io.sources.model)
        if any(token >= io.sources.shape.vocabulary for prompt in prompts for token in prompt):
            return {"samples": [], "left_out": "a prompt has a token that the embedding lacks"}
        for name, model in models.items():
            with model.runnable(resident=len(model.blocks)) as whole:
                for row, prompt in zip(rows, prompts, strict=True):
                    row[name] = complete(whole, tokenizer, prompt, limit)
    # A model's own code or template may fail in any way, and that must not cost the scores.
    except Exception as error:
        logger.info("Generating samples failed", exc_info=True)
        return {"samples": [], "left_out": f"generating failed with {type(error).__name__}"}
    return {"samples": rows, "chat": chat, "most_tokens": limit}
