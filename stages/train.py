"""Train all of the model's weights, in one stage of a curriculum if there is one."""

from collections.abc import Sequence
from typing import Any

import torch

from gsqflow.export.loading import load_weights
from gsqflow.methods.train.answering import replies
from gsqflow.methods.train.examples import Example, read_examples
from gsqflow.methods.train.model import TrainedModel, add_latent_tokens, stored_type
from gsqflow.methods.train.rows import Encoder, Row
from gsqflow.methods.train.trainer import Trainer, TrainingData
from gsqflow.models.building import build_random
from gsqflow.models.reasoning import LATENT_TOKENS, Reasoning
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.models.sources.tokenizer import load_tokenizer
from gsqflow.planning.graph.preflight import MOST_BFLOAT16_KL
from gsqflow.planning.graph.result_files import EXAMPLES, LOSSES, STAGE_MODEL, TOKENS
from gsqflow.planning.graph.train import TrainSettings
from gsqflow.portions import usual_micro_batch
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.training.whole_model import sum_over_batches


def run(settings: TrainSettings, io: JobIO) -> Metrics:
    earlier, trust = io.inputs.get("earlier"), io.sources.trust_remote_code
    source = earlier.folder / STAGE_MODEL if earlier else io.sources.model
    tokenizer = load_tokenizer(source, trust)
    seed = derive_seed(settings.seed, "train", settings.phase)
    torch.manual_seed(seed)
    if settings.init == "random" and not earlier:
        model = build_random(source, trust)
    else:
        model = load_weights(source, torch.float32, trust)
    if settings.adds_tokens:
        add_latent_tokens(model, tokenizer)

    micro_batch = io.runtime.micro_batch or usual_micro_batch(io.device.type, settings.length)
    if TOKENS in io.inputs["data"].record.files:
        reasoning, data = None, windows(io.inputs["data"].open(), micro_batch)
    else:
        reasoning = reasoning_of(settings, tokenizer)
        data = examples(settings, io, model, Encoder(tokenizer, reasoning), micro_batch)
    trained = TrainedModel(model, reasoning, io.runtime)
    trainer = Trainer(model, stored_type(source), data, settings.optimizing, seed, io.runtime)
    if io.runtime.chooses_precision:  # `preflight` only sees the model once it is trained
        trainer.avoid_harmful_bfloat16(MOST_BFLOAT16_KL)
    metrics = trainer.train()

    trained.save(source, io.folder / STAGE_MODEL, trust)
    if settings.adds_tokens and io.runtime.process_group.is_rank_zero:
        tokenizer.save_pretrained(io.folder / STAGE_MODEL)
    io.save(LOSSES, trainer.state.curves())
    # One stage of a curriculum may have nothing left to learn, but not all.
    is_trained = metrics["best_step"] or (earlier and earlier.metrics.get("is_trained", True))
    return metrics | {"is_trained": bool(is_trained)}


def reasoning_of(settings: TrainSettings, tokenizer: Any) -> Reasoning:
    tokens = tokenizer.convert_tokens_to_ids(list(LATENT_TOKENS)) if settings.latents else None
    return Reasoning(dropped_steps=settings.dropped_steps, latents=settings.latents, tokens=tokens)


def windows(stored: Checkpoint, micro_batch: int) -> TrainingData:
    def read(split: str, numbers: Sequence[int]) -> list[Row]:
        rows = (Row(*stored.read(split, range(n, n + 1))[0].tolist()) for n in numbers)
        return [row.trimmed() for row in rows]

    held_out = read("held_out", range(stored.shape("held_out")[0]))
    count = stored.shape("training")[0]
    return TrainingData(lambda numbers: read("training", numbers), count, held_out, micro_batch)


def examples(
    settings: TrainSettings, io: JobIO, model: Any, encoder: Encoder, micro_batch: int
) -> TrainingData:
    folder = io.inputs["data"].folder
    training, held_out = (
        list(read_examples(folder / EXAMPLES[n])) for n in ("training", "held_out")
    )
    process_group = io.runtime.process_group

    def count_right(batch: Sequence[Example]) -> int:
        questions = [example.question for example in batch]
        given = replies(model, encoder, questions, settings.length, process_group)
        return sum(map(Example.is_answered_by, batch, given))

    def accuracy() -> float:
        return sum_over_batches(count_right, held_out, micro_batch, process_group) / len(held_out)

    return TrainingData(
        rows=lambda numbers: encoder.rows([training[n] for n in numbers]),
        count=len(training),
        held_out=encoder.rows(held_out),
        micro_batch=micro_batch,
        accuracy=accuracy if settings.by_accuracy else None,
    )
