"""An OpenAI-compatible server on loopback, in front of a stock transformers model."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch


@torch.no_grad()
def greedy(model, tokenizer, tokens, limit):
    written = model.generate(torch.tensor([tokens]), max_new_tokens=limit, do_sample=False)
    return tokenizer.decode(written[0, len(tokens) :], skip_special_tokens=True)


@torch.no_grad()
def _choice(model, tokenizer, body, prompt):
    tokens = tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
    text = greedy(model, tokenizer, tokens, body["max_tokens"])
    probabilities = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    echoed = [
        None,
        *probabilities[range(len(tokens) - 1), tokens[1:]].tolist(),
        float(probabilities[-1].max()),
    ]
    tops = [None, *({"top": value} for value in probabilities.amax(-1).tolist())]
    logprobs = {"token_logprobs": echoed, "top_logprobs": tops}
    return {"text": text, "message": {"content": text}, "logprobs": logprobs}


@contextmanager
def serving(model, tokenizer):
    """Yield its address, and a list that takes each request's path, key and body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            asked = body["messages"][0]["content"] if "messages" in body else body["prompt"]
            prompts = [asked] if isinstance(asked, str) or isinstance(asked[0], int) else asked
            choices = [
                _choice(model, tokenizer, body, p) | {"index": n} for n, p in enumerate(prompts)
            ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": choices}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
