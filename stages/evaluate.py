"""Score the exported files against the original model, and let both go on with a few prompts."""

import logging
from typing import Any

from gsqflow.evaluation.engine_check import check_in_llama_cpp
from gsqflow.evaluation.scoring import score
from gsqflow.files import write_json
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.adapter import BlockModel
from gsqflow.models.generation import complete, fits_in_memory
from gsqflow.pipeline.result_files import METRICS, SAMPLES
from gsqflow.pipeline.stages.finish import MOST_SAMPLED_WEIGHTS, EvaluateSettings
from gsqflow.text.chat import TODAY

logger = logging.getLogger("gsqflow.evaluate")

METRICS_FORMAT = SAMPLES_FORMAT = 1
SAMPLE_TOKENS, REPLY_TOKENS = 32, 64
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
    models = {"original": io.model(), "quantized": io.exported_model()}
    scores: Metrics = score(models["quantized"], models["original"], windows, io.report)
    if len(exports := io.exports()) > 1:
        first, *others = exports
        scores["exports"] = {first: dict(scores)} | {
            name: score(io.exported_model(exports[name]), models["original"], windows, io.report)
            for name in others
        }
    if io.init_gguf.file:
        baseline = score(
            io.model(checkpoint=io.init_gguf.file), models["original"], windows, io.report
        )
        scores |= {f"start_{name}": baseline[name] for name in ("perplexity", "kl")}
    if path := exports.get("gguf"):
        in_file = io.exported_model(path)
        if checked := check_in_llama_cpp(path, in_file, io.tokenizer(), windows, io.folder):
            scores["llama_cpp"] = checked
    text = {"text": settings.text, "windows": len(windows), "length": windows.shape[1]}
    metrics = scores | text | io.inputs["export"].metrics
    write_json(io.folder / METRICS, {"format": METRICS_FORMAT} | metrics)
    write_json(
        io.folder / SAMPLES,
        {"format": SAMPLES_FORMAT} | samples(settings, io, models),
    )
    return metrics


def samples(settings: EvaluateSettings, io: JobIO, models: dict[str, BlockModel]) -> Metrics:
    if not settings.samples:
        return {"samples": [], "left_out": "eval.samples is off"}
    large = models["original"].checkpoint.weight_count() > MOST_SAMPLED_WEIGHTS
    if (large and io.device.type == "cpu") or not fits_in_memory(models["original"]):
        return {"samples": [], "left_out": "the model is too large to hold whole"}
    tokenizer = io.tokenizer()
    chat = bool(tokenizer.chat_template)
    texts, limit = (QUESTIONS, REPLY_TOKENS) if chat else (OPENINGS, SAMPLE_TOKENS)
    rows = [{"prompt": text} for text in settings.prompts or texts]
    try:
        prompts = [prompt_tokens(tokenizer, row["prompt"]) for row in rows]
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


def prompt_tokens(tokenizer: Any, text: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(text).input_ids
    # Thinking would take all of a sample's tokens, and today's date would change it every day.
    options = {"enable_thinking": False, "strftime_now": TODAY.strftime}
    turns = [{"role": "user", "content": text}]
    chat = tokenizer.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True, **options
    )
    return tokenizer(chat, add_special_tokens=False).input_ids
