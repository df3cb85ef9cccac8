"""Have the model write conversations, for a text whose source is `self_chat`."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.replies import question_tokens
from gsqflow.log import logger
from gsqflow.methods.self_chat.dialogue import PROMPT_TOKENS, Dialogue
from gsqflow.methods.self_chat.transcript import Transcript
from gsqflow.methods.self_chat.writers import LocalWriter, ServerWriter, Writer
from gsqflow.models.generation import most_rows, ready_to_write
from gsqflow.planning.graph.result_files import CONVERSATIONS
from gsqflow.planning.graph.texts import ConverseSettings
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.text.prompts import read_prompts

SERVER_BATCH = 64
SCORED_ONE_IN = 5  # one in so many of the user's prompts is kept for the scores


def run(settings: ConverseSettings, io: JobIO) -> Metrics:
    tokenizer, steps = io.tokenizer(), settings.length + PROMPT_TOKENS
    prompts = fitting(prompts_of(settings, io), tokenizer, settings.length)
    transcript = Transcript(tokenizer, settings.windows, settings.length)
    with ExitStack() as stack:
        writer: Writer
        if server := io.sources.chat_server:
            writer = ServerWriter(server, tokenizer)
            batch_size = SERVER_BATCH
        else:
            batch_size = most_rows(model := io.model(), steps)
            ready = stack.enter_context(ready_to_write(model, batch_size, steps))
            writer = LocalWriter(ready, tokenizer)
        dialogue = Dialogue(writer, tokenizer, settings.length)
        seed = derive_seed(settings.seed, "converse", settings.split)
        transcript.write(dialogue, prompts, batch_size, seed, io.runtime.supervisor)
    (io.folder / CONVERSATIONS).write_bytes(transcript.data)
    return {"conversations": len(transcript.lines)}


def prompts_of(settings: ConverseSettings, io: JobIO) -> list[str]:
    """Return the prompts of the job's split, shuffled. Scores get none that training gets."""
    if not io.sources.chat_prompts:
        return []
    prompts = read_prompts(io.sources.chat_prompts)
    order = np.random.default_rng(derive_seed(settings.seed, "prompts")).permutation(len(prompts))
    count = max(1, len(prompts) // SCORED_ONE_IN)
    is_scored = settings.split.startswith("evaluation")
    return [prompts[place] for place in (order[:count] if is_scored else order[count:])]


def fitting(prompts: list[str], tokenizer: Any, length: int) -> list[str]:
    """Return the prompts behind which a window has room for an answer."""
    short = [text for text in prompts if len(question_tokens(tokenizer, text)) < length]
    if prompts and not short:
        raise GsqflowError(
            f"self_chat.prompts: each fills a window of {length} tokens. Raise the text's `length`."
        )
    if left := len(prompts) - len(short):
        logger.warning("%d prompts are left out, since each fills a window by itself.", left)
    return short
