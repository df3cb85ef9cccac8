"""An OpenAI-compatible server on loopback, with the traits of vLLM, llama-server or Ollama."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

DROP = "drop"  # as a fault: close the connection without a word


@torch.no_grad()
def greedy(model, tokenizer, tokens, limit):
    written = model.generate(torch.tensor([tokens]), max_new_tokens=limit, do_sample=False)
    return tokenizer.decode(written[0, len(tokens) :], skip_special_tokens=True)


def refusal(status, words, **headers):
    return status, {"error": {"message": words, "code": status}}, headers


@torch.no_grad()
def _echoed(model, tokens):
    chances = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    own = [None, *chances[range(len(tokens) - 1), tokens[1:]].tolist(), float(chances[-1].max())]
    tops = [None, *({"top": value} for value in chances.amax(-1).tolist())]
    return {"token_logprobs": own, "top_logprobs": tops}


def _without_marks(text, tokenizer, kind, body):
    """Each server drops special tokens from a reply, unless it is asked in its own way not to."""
    marks = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if kind == "vllm":
        kept = [] if body.get("skip_special_tokens", True) else marks
    else:
        kept = body.get("preserved_tokens", [])
    for mark in set(marks) - set(kept):
        text = text.replace(mark, "")
    return text


def _reply(model, tokenizer, kind, body):
    if kind == "vllm" and "tools" in body and "tool_choice" not in body:
        return refusal(400, '"auto" tool choice requires --enable-auto-tool-choice')
    prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
    if kind == "ollama" and not isinstance(prompt, str):
        return refusal(400, "json: cannot unmarshal array into Go struct field")
    tokens = tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
    limit, choice = body["max_tokens"], {"index": 0, "logprobs": None, "finish_reason": "stop"}
    if isinstance(model, torch.nn.Module):
        text = greedy(model, tokenizer, tokens, limit)
    else:
        written = tokenizer(model(tokenizer.decode(tokens), body), add_special_tokens=False)
        text = _without_marks(tokenizer.decode(written.input_ids[:limit]), tokenizer, kind, body)
        choice["finish_reason"] = "length" if len(written.input_ids) >= limit else "stop"
    if body.get("logprobs"):  # llama-server ignores `echo`, and has a form of its own
        choice["logprobs"] = _echoed(model, tokens) if kind == "vllm" else {"content": [{}]}
    if "messages" not in body:
        choice["text"] = text
    else:  # Ollama ignores `chat_template_kwargs`, and so a thinking model thinks
        thinks = kind == "ollama"
        choice["message"] = {"content": "", "reasoning": text} if thinks else {"content": text}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": len(tokens)}}, {}


@contextmanager
def serving(model, tokenizer, kind="vllm", fault=lambda body: None):
    """Yield its address, and a list that takes each request's path, key and body.

    `model` is a stock one, or a function from a prompt's text and the request to what follows.
    `fault` may return what is sent in place of the right reply.
    """
    requests, one_at_a_time = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            if (reply := fault(body)) == DROP:
                return
            with one_at_a_time:
                status, content, headers = reply or _reply(model, tokenizer, kind, body)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
