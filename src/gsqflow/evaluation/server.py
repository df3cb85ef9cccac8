"""Asking an OpenAI-compatible server."""

import json
import os
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from gsqflow.config.evaluation import Server
from gsqflow.errors import GsqflowError

KEY_VARIABLE = "OPENAI_API_KEY"
PATIENCE_SECONDS = 1800  # a server on a CPU may write only a few tokens a second
BUSY, WAITS = (429, 502, 503, 504), (1, 4, 16)


def endpoint(server: Server, name: str) -> str:
    return f"{server.url.rstrip('/')}/{name}"


def reply(server: Server, prompt: str, as_chat: bool, limit: int) -> str:
    """Return the greedy continuation, or the answer to a user's message."""
    chat = {
        "messages": [{"role": "user", "content": prompt}],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    asked = chat if as_chat else {"prompt": prompt}
    choice = first_choice(server, asked | {"max_tokens": limit, "temperature": 0})
    return (choice["message"]["content"] if as_chat else choice["text"]) or ""


def first_choice(server: Server, asked: dict[str, Any]) -> dict[str, Any]:
    """Return a choice with a `message` if `messages` are asked, and else with a `text`."""
    body, as_chat = asked | {"model": server.model}, "messages" in asked
    url = endpoint(server, "chat/completions" if as_chat else "completions")
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if key := os.environ.get(KEY_VARIABLE):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        choice = _send(request)["choices"][0]
        if as_chat:  # an answer that only calls a tool may have none
            return choice | {"message": {"content": None} | choice["message"]}
        return choice | {"text": choice["text"]}
    except HTTPError as error:
        said = " ".join(error.read().decode(errors="replace").split()[:40])
        raise GsqflowError(f"{url} answers {error.code}: {said}") from error
    except (OSError, HTTPException) as error:
        raise GsqflowError(
            f"{url} can't be reached: {getattr(error, 'reason', error)}. Serve the model there as "
            f"`{server.model}`, and run again. Everything else is kept."
        ) from error
    except (ValueError, LookupError, TypeError) as error:
        raise GsqflowError(f"{url} doesn't answer as an OpenAI-compatible server does.") from error


def _send(request: Request, waits: tuple[int, ...] = WAITS) -> Any:
    try:
        with urlopen(request, timeout=PATIENCE_SECONDS) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code not in BUSY or not waits:
            raise
    time.sleep(waits[0])
    return _send(request, waits[1:])
