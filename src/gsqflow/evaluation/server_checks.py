"""Small requests that show whether a server can do a job, before anything costly starts."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from gsqflow.errors import GsqflowError
from gsqflow.evaluation.harness import needs_prompt_logprobs
from gsqflow.evaluation.server import BadReply, Body, Client, NotServed, Unparsed
from gsqflow.evaluation.tasks import ANSWERS_TASK, QUANTIZED, ServedTasks

Asking = Literal["chat", "generation", "logprobs"]

QUESTION = "The capital of France is"
# Unlike tokenizers cut this into unlike numbers of tokens.
VARIED = "In 1234567890, 日本の首都は東京です. Это простой текст. भारत एक देश है. 한국어 문장. Done"
TOKENS_APART = 3  # a server may add a start token, and split a text's first word in its own way
ONE_TOKEN = {"max_tokens": 1, "temperature": 0, "seed": 0}


def asking_of(task: str, file: Path | None, tokenizer: Any, chat: bool) -> Asking:
    """Return what a task asks of a server."""
    if task == ANSWERS_TASK:
        return "chat" if chat and tokenizer.chat_template else "generation"
    return "logprobs" if needs_prompt_logprobs(task, file) else "generation"


def check_tokens(client: Client, tokenizer: Any) -> None:
    """Refuse a server that takes no tokens as a prompt, or would read them as other text."""
    usage = _probe(client, {"prompt": VARIED}).get("usage") or {}
    ours, theirs = len(tokenizer(VARIED).input_ids), usage.get("prompt_tokens")
    try:
        _probe(client, {"prompt": tokenizer(QUESTION).input_ids})
    except BadReply as error:
        raise GsqflowError(
            f"{error}\nPrompts are sent as tokens, which vLLM and llama-server take, and Ollama "
            "doesn't."
        ) from None
    if theirs and abs(ours - theirs) > TOKENS_APART:
        raise GsqflowError(
            f"{client.server.url} serves another model as `{client.server.model}`: it makes "
            f"{theirs} tokens of a text that has {ours} for this model's tokenizer."
        )


def accepts(client: Client, fields: Body) -> bool:
    try:
        _probe(client, fields | {"prompt": QUESTION})
    except BadReply:
        return False
    return True


def check_task(client: Client, tokenizer: Any, asking: Asking, answer_tokens: int) -> None:
    if asking == "chat":
        _probe(client, {"messages": [{"role": "user", "content": QUESTION}]})
        client.chat_answer(QUESTION, answer_tokens)
        return
    check_tokens(client, tokenizer)
    if asking == "logprobs" and not _gives_prompt_logprobs(client, tokenizer(QUESTION).input_ids):
        raise GsqflowError(
            f"{client.server.url} gives no log-probabilities for a prompt, which multiple choice "
            "and perplexity need. vLLM gives them, and llama-server doesn't. Leave out the server, "
            "or keep to tasks that generate their answers, such as gsm8k."
        )


def check_ahead(served: ServedTasks, tasks: Mapping[str, Path | None], tokenizer: Any) -> None:
    """Check each subject's server, which may not be up until there is an export to serve."""
    askings = {asking_of(task, file, tokenizer, served.chat) for task, file in tasks.items()}
    for subject, server in served.servers.items():
        client = Client(server)
        try:
            for asking in sorted(askings):
                check_task(client, tokenizer, asking, served.answer_tokens)
        except NotServed:
            if "logprobs" in askings and subject == QUANTIZED and served.only_gguf:
                raise GsqflowError(
                    "eval.tasks need log-probabilities for a prompt, which llama-server and Ollama "
                    "don't give, and the only export is a GGUF file. Leave out eval.server, or "
                    "keep to tasks that generate their answers. If your server does give them, "
                    f"let it show that now: serve the original at {server.url} as `{server.model}`."
                ) from None


def _gives_prompt_logprobs(client: Client, tokens: list[int]) -> bool:
    with suppress(BadReply, LookupError, TypeError):
        reply = _probe(client, {"prompt": tokens, "echo": True, "logprobs": 1})
        return len(reply["choices"][0]["logprobs"]["token_logprobs"]) == len(tokens) + 1
    return False


def _probe(client: Client, body: Body) -> dict[str, Any]:
    with suppress(Unparsed):  # the request was understood
        return client.probe(body | ONE_TOKEN)
    return {}
