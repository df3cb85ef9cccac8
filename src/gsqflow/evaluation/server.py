"""Asking an OpenAI-compatible server. No other code sends it a request, or reads its key."""

import json
import os
import time
from collections.abc import Callable, Sequence
from multiprocessing import TimeoutError as NothingCame
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, MaxRetryError, ProtocolError

from gsqflow.config.evaluation import Server
from gsqflow.errors import GsqflowError

Body = dict[str, Any]  # of a request
Choice = dict[str, Any]  # in a reply

REQUESTS_AT_ONCE = 16
PATIENCE_SECONDS = 1800  # between replies: a server on a CPU may write a few tokens a second
STRAGGLER_SECONDS = 300  # the least that the last few of a batch are waited for
PROBE_SECONDS = 300  # for a single token, which leaves time to load the model
CONNECT_SECONDS = 20
# For a busy server and a dropped connection. It waits a minute in all, or as Retry-After says.
RETRY = urllib3.Retry(
    total=6,
    other=0,
    backoff_factor=1,
    status_forcelist=(429, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)
TRIES = 3  # of a question whose reply failed
ABORTED = ("abort", "error")  # as a finish_reason
UNPARSED = "Failed to parse input"  # llama-server's words, with status 500


class NotServed(GsqflowError):
    """Nothing at the address serves the model, which may yet change."""


class BadReply(GsqflowError):
    """One request failed, and others may succeed."""


class Unparsed(BadReply):
    """The model wrote what its server can't parse, such as bytes that are no UTF-8."""


class Client:
    def __init__(self, server: Server) -> None:
        self.server, self._key = server, _key_of(server)
        self.unparsed = 0  # how many of `answers` were empty for that reason
        self._connections = _connections_to(server)

    def probe(self, body: Body) -> dict[str, Any]:
        """Return the whole reply to a small request, without waiting for the server to start."""
        for _ in range(TRIES):
            (reply,) = self._replies([body], RETRY.new(connect=0), PROBE_SECONDS, lambda _: None)
            if type(reply) is not BadReply:
                break
        if isinstance(reply, BadReply):
            raise reply
        return reply

    def choices(
        self, bodies: Sequence[Body], progress: Callable[[float], None] = lambda _: None
    ) -> list[Choice | BadReply]:
        """Return a choice with a `message` for a body with `messages`, and else with a `text`."""
        replies = self._replies(bodies, RETRY, PATIENCE_SECONDS, progress)
        return [each if isinstance(each, BadReply) else each["choices"][0] for each in replies]

    def answers(self, bodies: Sequence[Body]) -> list[Choice]:
        """Return a choice for every question, since leaving one out would change the score."""
        answers = []
        for body, choice in zip(bodies, self.choices(bodies), strict=True):
            for _ in range(TRIES - 1):
                if type(choice) is BadReply:
                    (choice,) = self.choices([body])
            if isinstance(choice, Unparsed) and not body.get("echo"):  # the model's own mistake
                self.unparsed += 1
                choice = {"text": "", "message": {"content": ""}}
            if isinstance(choice, BadReply):
                raise choice
            answers.append(choice)
        return answers

    def chat_answer(self, question: str, limit: int) -> str:
        """Return the greedy answer to a user's message, through the server's own template."""
        body = {
            "messages": [{"role": "user", "content": question}],
            "chat_template_kwargs": {"enable_thinking": False},
        }
        message = self.answers([body | {"max_tokens": limit, "temperature": 0}])[0]["message"]
        if not message.get("content") and message.get(
            "reasoning_content", message.get("reasoning")
        ):
            raise GsqflowError(
                f"At {self.server.url} the model reasons although it is asked not to, and gives no "
                f"answer within {limit} tokens. Serve it with vLLM or llama-server, which pass on "
                "`enable_thinking`, or raise eval.answer_tokens."
            )
        return message.get("content") or ""

    def _replies(
        self,
        bodies: Sequence[Body],
        retry: urllib3.Retry,
        patience: float,
        progress: Callable[[float], None],
    ) -> list[dict[str, Any] | BadReply]:
        def ask(number: int) -> tuple[int, dict[str, Any] | BadReply]:
            try:
                return number, self._post(bodies[number], retry)
            except BadReply as failure:
                return number, failure

        replies: dict[int, dict[str, Any] | BadReply] = {}
        began = last_came = time.monotonic()
        # Unlike concurrent.futures, this pool doesn't wait for a stalled request after Ctrl-C.
        with ThreadPool(min(REQUESTS_AT_ONCE, len(bodies)) or 1) as threads:
            arriving = threads.imap_unordered(ask, range(len(bodies)))
            for left in range(len(bodies), 0, -1):
                # Once most are answered, the server works, and the rest has stalled if it is late.
                is_mostly_done = 4 * left <= len(bodies)
                late = max(STRAGGLER_SECONDS, 2 * (last_came - began))
                try:
                    number, replies[number] = arriving.next(late if is_mostly_done else patience)
                except NothingCame:
                    if is_mostly_done:
                        break
                    raise GsqflowError(
                        f"{self.server.url} has answered nothing for {patience / 60:.0f} minutes."
                    ) from None
                last_came = time.monotonic()
                progress(len(replies) / len(bodies))
        stalled = BadReply(f"{self.server.url} leaves a request unanswered.")
        return [replies.get(number, stalled) for number in range(len(bodies))]

    def _post(self, body: Body, retry: urllib3.Retry) -> dict[str, Any]:
        as_chat = "messages" in body
        url = f"{self.server.url.rstrip('/')}/{'chat/completions' if as_chat else 'completions'}"
        # Errors are raised `from None`, or the log would get the server's words as they came.
        try:
            response = self._connections.request(
                "POST",
                url,
                json=body | {"model": self.server.model},
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                retries=retry,
                redirect=False,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=None),
            )
        except HTTPError as error:
            cause = error.reason if isinstance(error, MaxRetryError) else error
            if isinstance(cause, ProtocolError):
                raise BadReply(f"{url} drops the connection: {self._quoted(cause)}") from None
            if isinstance(cause, InvalidHeader):
                raise BadReply(f"{url} is busy: {self._quoted(cause)}") from None
            raise NotServed(
                f"{url} can't be reached: {self._quoted(cause)}. Serve the model there as "
                f"`{self.server.model}`, and run again. Everything else is kept."
            ) from None
        if response.status != 200:
            raise self._refusal(url, response.status, response.data)
        try:
            reply = response.json()
            choice = reply["choices"][0]
            is_whole = (
                isinstance(choice["message"], dict) if as_chat else choice["text"] is not None
            )
            reason = choice.get("finish_reason")
        except (ValueError, LookupError, TypeError):
            raise BadReply(f"{url} doesn't answer as an OpenAI-compatible server does.") from None
        if reason in ABORTED or not is_whole:
            raise BadReply(f"{url} aborts its reply.")
        return reply

    def _refusal(self, url: str, status: int, data: bytes) -> GsqflowError:
        start = f"{url} answers {status}"
        if status in (401, 403):  # its words are left out, since they may quote a part of the key
            if self._key:
                return GsqflowError(f"{start}: it refuses the key in {self.server.api_key_env}.")
            return GsqflowError(
                f"{start}, and was sent no key. Beside its `url`, name the environment variable "
                "that holds one, as in `api_key_env: OPENAI_API_KEY`."
            )
        if 300 <= status < 400:
            return GsqflowError(f"{start}, a redirect. Give its final address as `url`.")
        try:  # undo JSON's escapes, behind which the key wouldn't be found
            text = json.dumps(json.loads(data), ensure_ascii=False)
        except ValueError:
            text = data.decode(errors="replace")
        kind = NotServed if status == 404 else Unparsed if UNPARSED in text else BadReply
        return kind(f"{start}: {self._quoted(text)}")

    def _quoted(self, said: object) -> str:
        text = str(said).replace(self._key, "[key]") if self._key else str(said)
        return " ".join(text.split())[:300]


def _key_of(server: Server) -> str | None:
    if not (name := server.api_key_env):
        return None
    key = os.environ.get(name, "").strip()
    if not key:
        raise GsqflowError(f"The environment variable {name} isn't set, which api_key_env names.")
    # http.client's refusal of such a header would quote it.
    if not key.isascii() or not key.isprintable() or set(key) & set('"\\'):
        raise GsqflowError(f"The environment variable {name} holds characters that no API key has.")
    return key


def _connections_to(server: Server) -> urllib3.PoolManager:
    """Use the environment's proxy beyond loopback. It only tunnels HTTPS, and so sees no key."""
    scheme, _, rest = server.url.partition("://")
    address = getproxies().get(scheme)
    if not address or server.is_loopback or proxy_bypass(rest.partition("/")[0]):
        return urllib3.PoolManager(maxsize=REQUESTS_AT_ONCE)
    proxy = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
    login = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth) if proxy.auth else None)
    return urllib3.ProxyManager(
        proxy._replace(auth=None).url, proxy_headers=login, maxsize=REQUESTS_AT_ONCE
    )
