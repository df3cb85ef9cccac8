"""How often a chat model's answers go round in a loop, or don't stop."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from gsqflow.config.evaluation import REPLY_TOKENS
from gsqflow.errors import GsqflowError
from gsqflow.models.block_model import BlockModel
from gsqflow.models.generation import continue_prompts, most_rows, ready_to_write
from gsqflow.models.sources.tokenizer import end_tokens
from gsqflow.text.chat import apply_template, marks_of
from gsqflow.text.marks import THINKING, Marks

RUN, REPEATS = 16, 4  # an answer loops if it has the same run of tokens this often
# Each of these can be answered in far fewer tokens than the limit.
FORMS = (
    *("Briefly, what is {}?", "Give three facts about {}.", "Write a short poem about {}."),
    *("Explain {} to a child in one paragraph.", "Ask me two quiz questions on {}."),
    *("Write a short note that invites a friend to a talk on {}.", "Why does {} matter?"),
    "Suggest five titles for a book on {}.",
)
TOPICS = (
    *("gravity", "the Roman Empire", "recursion", "inflation", "jazz", "photosynthesis", "chess"),
    *("the Moon", "baking bread", "a prime number", "democracy", "the internet", "sleep"),
    *("a volcano", "machine translation", "the Pacific Ocean"),
)


def questions(count: int) -> list[str]:
    """Return questions of which neighbours differ in both form and topic."""
    pairs = product(range(len(FORMS)), range(len(TOPICS)))
    return [FORMS[(turn + n) % len(FORMS)].format(TOPICS[n]) for turn, n in pairs][:count]


def question_tokens(tokenizer: Any, text: str) -> list[int]:
    """Return a prompt that the model answers at once, since reasoning would take all its tokens."""
    asked, options = [{"role": "user", "content": text}], dict.fromkeys(THINKING, False)
    chat = apply_template(tokenizer, asked, None, add_generation_prompt=True, **options)
    with suppress(GsqflowError):  # of a template that takes only a single turn
        chat += _past_reasoning(chat, marks_of(tokenizer))
    return tokenizer(chat, add_special_tokens=False).input_ids


def _past_reasoning(prompt: str, marks: Marks) -> str:
    """Return what closes or skips the reasoning, under a template that has no switch for it."""
    begun, reasoning = prompt.rpartition(marks.after_user or prompt)[2], marks.reasoning
    if begun:
        is_open = begun.strip() == reasoning.opens.strip()
        return reasoning.closes + reasoning.before_words if is_open else ""
    before_words = min(reasoning.empty, key=len)
    return before_words if before_words.strip() else ""


def loops(tokens: Sequence[int]) -> bool:
    runs = Counter(tuple(tokens[n : n + RUN]) for n in range(len(tokens) - RUN + 1))
    return max(runs.values(), default=0) >= REPEATS


def count_faults(
    model: BlockModel,
    tokenizer: Any,
    count: int,
    report: Callable[[int, int], None] = lambda *_: None,
) -> dict[str, int]:
    """Count the greedy answers to `count` questions that loop, and those that don't stop."""
    prompts = [question_tokens(tokenizer, text) for text in questions(count)]
    steps, ends = REPLY_TOKENS + max(map(len, prompts)), end_tokens(tokenizer)
    rows, answers = min(count, most_rows(model, steps)), list[list[int]]()

    def progress(share: float) -> None:  # of the batch that is being written
        written = len(answers) + share * min(rows, count - len(answers))
        report(int(written * REPLY_TOKENS), count * REPLY_TOKENS)

    with ready_to_write(model, rows, steps) as whole:
        for start in range(0, count, rows):
            batch = prompts[start : start + rows]
            answers += continue_prompts(
                whole, batch, [REPLY_TOKENS] * len(batch), ends, progress=progress
            )
    unstopped = sum(len(answer) == REPLY_TOKENS for answer in answers)
    return {"looping": sum(map(loops, answers)), "unstopped": unstopped}
