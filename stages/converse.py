"""Have the model write conversations, for a text whose source is `self_chat`."""

import math
from contextlib import ExitStack

import numpy as np

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.server import Client
from gsqflow.evaluation.server_checks import check_tokens
from gsqflow.log import logger
from gsqflow.methods.self_chat.dialogue import Dialogue, mark_tokens
from gsqflow.methods.self_chat.subjects import SUBJECTS
from gsqflow.methods.self_chat.transcript import Transcript, begin
from gsqflow.methods.self_chat.writers import LocalWriter, ServerWriter, Writer
from gsqflow.models.generation import most_rows, ready_to_write
from gsqflow.planning.graph.result_files import CONVERSATIONS
from gsqflow.planning.graph.texts import ConverseSettings
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.text.prompts import chat_prompts

SERVER_BATCH = 64
SCORED_ONE_IN = 5  # one in so many of the user's prompts is kept for the scores


def run(settings: ConverseSettings, io: JobIO) -> Metrics:
    tokenizer, length = io.tokenizer(), settings.length
    dialogue, transcript = (
        Dialogue(tokenizer, length),
        Transcript(tokenizer, settings.windows, length),
    )
    prompts, lead_in = fitting(
        prompts_of(settings, io), dialogue, length, io.sources.shape.positions
    )
    with ExitStack() as stack:
        writer: Writer
        if server := io.sources.chat_server:
            check_tokens(client := Client(server), tokenizer)
            writer, batch_size = ServerWriter(client, list(mark_tokens(tokenizer))), SERVER_BATCH
        else:
            batch_size = most_rows(model := io.model(), steps := lead_in + length)
            ready = stack.enter_context(ready_to_write(model, batch_size, steps))
            writer = LocalWriter(ready, tokenizer)
        seed = derive_seed(settings.seed, "converse", settings.split)
        transcript.write(dialogue, writer, prompts, batch_size, seed, io.runtime.supervisor)
    (io.folder / CONVERSATIONS).write_bytes(transcript.data)
    return {"conversations": len(transcript.lines)}


def prompts_of(settings: ConverseSettings, io: JobIO) -> list[str]:
    """Return the prompts of the job's split, shuffled. Scores get none that training gets."""
    if not io.sources.chat_prompts:
        return []
    prompts = chat_prompts(io.sources.chat_prompts)
    order = np.random.default_rng(derive_seed(settings.seed, "prompts")).permutation(len(prompts))
    count = max(1, len(prompts) // SCORED_ONE_IN)
    is_scored = settings.split.startswith("evaluation")
    return [prompts[place] for place in (order[:count] if is_scored else order[count:])]


def fitting(
    prompts: list[str], dialogue: Dialogue, length: int, positions: int | None
) -> tuple[list[str], int]:
    """Return the prompts that fit the model's context, and the most tokens before an answer."""
    if not prompts:
        return [], max(dialogue.lead_in(begin(n, [], 0)) for n in range(len(SUBJECTS)))
    tokens = {text: dialogue.lead_in(begin(0, [text], 0)) for text in prompts}
    most = max(length, positions - length) if positions else math.inf
    if not (short := [text for text in prompts if tokens[text] < most]):
        raise GsqflowError(
            f"self_chat.prompts: none leaves room for an answer in the model's context of "
            f"{positions} tokens."
        )
    if left := len(prompts) - len(short):
        logger.warning("%d prompts are left out, since they fill the model's context.", left)
    return short, max(tokens[text] for text in short)
