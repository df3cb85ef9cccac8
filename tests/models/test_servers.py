"""Servers as they are, with their faults, and where their keys go."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest
import urllib3
import yaml
from support.chats import TEMPLATES, chat_tokenizer, make_chat_model
from support.direct import Direct
from support.families import stock_load
from support.llama_cpp import make_wide_model
from support.needs import lacking
from support.project import contents
from support.server import DROP, refusal, serving
from support.tasks import write_tasks
from support.tiny import END, make_model, make_text, make_tokenizer

from gsqflow.config.evaluation import Server
from gsqflow.errors import GsqflowError
from gsqflow.evaluation import server as servers
from gsqflow.evaluation.server import BadReply, Client
from gsqflow.methods.self_chat.writers import Request, ServerWriter

UNTRAINED = {"gumbel": {"steps": 0}, "hessian": {"sequential": False}}
CHAT = {"source": "self_chat", "sequences": 7, "held_out": 1, "length": 256}
CONVERSE, KEY = "conversations/calibration", "made-up/0123456789"
ASKED = {"prompt": [1, 2], "max_tokens": 4}
UNPARSED = refusal(500, "Failed to parse input at pos 0: x")


def words(_prompt, body):
    return " " + " ".join(make_text(body.get("seed", 0), 12).split())[:50]


def choosing(text, reason):
    return 200, {"choices": [{"text": text, "finish_reason": reason}]}, {}


def chatting(folder, url, **changes):
    chat = {"server": {"url": url, "model": "m"} | changes}
    return Direct.around(folder, data=CHAT, self_chat=chat, **UNTRAINED)


def written(project):
    lines = (project.output / CONVERSE / "conversations.jsonl").read_bytes().splitlines()
    return list(map(json.loads, lines))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


@pytest.fixture
def tokenizer(tmp_path):
    make_chat_model(tmp_path / "model")
    return chat_tokenizer(tmp_path, TEMPLATES["chatml"])


@pytest.fixture
def waits(monkeypatch):
    """Note urllib3's waits in place of taking them."""
    taken = []
    clock = type("Clock", (), {"sleep": taken.append, "time": time.time})
    monkeypatch.setattr(urllib3.util.retry, "time", clock)
    return taken


@pytest.mark.parametrize("kind", ["vllm", "llama-server"])
def test_a_server_gets_one_start_token_and_its_replies_keep_their_marks(kind, tmp_path):
    template = "^" + TEMPLATES["chatml"] + "{% if tools %}{{ tools | tojson }}{% endif %}"
    make_chat_model(tmp_path / "model")
    tokenizer = make_tokenizer("^")
    tokenizer.chat_template = template
    tokenizer.add_special_tokens({"extra_special_tokens": ["|"]})
    tokenizer.save_pretrained(tmp_path / "model")

    def model(prompt, body):
        return words(prompt, body) + f"|mark{END}beyond the end"

    with serving(model, tokenizer, kind) as (url, requests):
        project = chatting(tmp_path, url)
        assert len(project.finish("tokens/calibration").tokens()) == 8
    for *_, body in requests[3:]:  # behind the probes
        assert body["prompt"][0] == tokenizer.bos_token_id != body["prompt"][1]
    chats = written(project)
    assert any("tools" in chat for chat in chats)
    assert all(c["messages"][1]["content"].endswith("|mark") for c in chats if "cut" not in c)
    assert not any("|" in chat["messages"][0]["content"] for chat in chats)

    project = chatting(tmp_path, url + "/moved", api_key_env="UNSET_NAME")
    project.finish("tokens/calibration")
    assert not project.computed


@pytest.mark.parametrize(
    "bad",
    [
        *(UNPARSED, refusal(400, "Too long"), refusal(429, "Slow down", Retry_After="1.5")),
        *(choosing("spoilt", "abort"), choosing("", "stop"), DROP),
    ],
)
def test_one_bad_reply_costs_one_conversation(bad, tokenizer, tmp_path, waits):
    failing = {}

    def fault(body):  # whenever the first answer is asked for
        is_answer = body.get("temperature") == 0.7
        return is_answer and failing.setdefault("seed", body["seed"]) == body["seed"] and bad

    with serving(words, tokenizer, fault=fault) as (url, _):
        project = chatting(tmp_path, url)
        assert len(project.finish("tokens/calibration").tokens()) == 8
    answers = [m["content"] for chat in written(project) for m in chat["messages"]]
    assert all(answers) and "spoilt" not in answers
    (warning,) = project.read(f"{CONVERSE}/result.json")["warnings"]
    assert warning.startswith(f"1 of {len(written(project)) + 1} conversations failed")


def test_a_server_that_is_of_no_use_ends_the_job_early_with_the_cause(tokenizer, tmp_path):
    other = make_tokenizer()
    other.add_tokens(["1234567890"])
    for options, cause in [
        ({"fault": lambda body: body.get("seed") and refusal(500, "Died")}, "gets nowhere.*Died"),
        ({"kind": "ollama"}, "Ollama doesn't"),
        ({"tokenizer": other}, "serves another model"),
    ]:
        with serving(**{"model": words, "tokenizer": tokenizer} | options) as (url, requests):
            with pytest.raises(GsqflowError, match=cause):
                chatting(tmp_path, url).finish()
            assert len(requests) <= 4 + 16  # the checks, and one batch
    with pytest.raises(GsqflowError, match="can't be reached"):
        chatting(tmp_path, url).finish()


def test_a_strict_server_and_a_probe_that_fails_once_cost_nothing(tokenizer, tmp_path):
    standard, faults = {"model", "prompt", "max_tokens", "temperature", "top_p", "seed"}, [500]

    def strict(body):
        status = faults.pop() if faults else 400 if body.keys() - standard else None
        return status and refusal(status, "Not permitted")

    with serving(words, tokenizer, fault=strict) as (url, _):
        (project := chatting(tmp_path, url)).finish("tokens/calibration")
    assert not project.read(f"{CONVERSE}/result.json")["warnings"]


def test_prompts_that_are_now_refused_do_not_block_an_output_that_is_past_them(
    tokenizer, tmp_path, monkeypatch
):
    (tmp_path / "prompts.txt").write_text("".join(f"What is {n}?\n" for n in range(20)))
    with serving(words, tokenizer) as (url, _):
        project = chatting(tmp_path, url)
        values = yaml.safe_load(project.config.read_text())
        values["self_chat"]["prompts"] = "prompts.txt"
        project.config.write_text(yaml.safe_dump(values))
        project.finish("tokens/calibration")
    monkeypatch.setattr("gsqflow.text.prompts.read_prompts", lambda _: [])
    assert CONVERSE in {job.name for job in project.survey().finished}
    project.config.write_text(yaml.safe_dump(values | {"output": "new"}))
    with pytest.raises(GsqflowError, match="at least two prompts"):
        project.survey()


def test_a_lone_stalled_request_is_a_bad_reply(monkeypatch):
    monkeypatch.setattr(servers, "STRAGGLER_SECONDS", 1)
    over = threading.Event()

    def stall(body):  # it answers in the end, or its retries would outlive the test
        if body["seed"] == 2:
            over.wait()

    with serving(words, make_tokenizer(), fault=stall) as (url, _):
        choices = Client(Server(url=url, model="m")).choices(
            [ASKED | {"seed": n} for n in range(4)]
        )
        over.set()
    assert [isinstance(each, servers.BadReply) for each in choices] == [False, False, True, False]


def test_a_dropped_connection_is_retried_and_so_is_a_busy_server_when_it_says(waits):
    faults = [DROP, refusal(429, "Slow down", Retry_After="77"), refusal(503, "Loading"), None]
    with serving(words, make_tokenizer(), fault=lambda _: faults.pop(0)) as (url, _):
        (choice,) = Client(Server(url=url, model="m")).choices([ASKED])
    assert choice["text"] and not faults and waits[0] == 77 and len(waits) == 2


@pytest.mark.long
def test_a_stalled_server_is_given_up_and_ctrl_c_does_not_wait_for_it(
    tokenizer, tmp_path, monkeypatch
):
    asked, over = threading.Event(), threading.Event()

    def stall(body):
        return body.get("seed") and (asked.set() or over.wait()) and DROP

    with serving(words, tokenizer, fault=stall) as (url, _):
        try:
            run = chatting(tmp_path, url).start()
            assert asked.wait(900)
            os.killpg(run.pid, signal.SIGINT)
            printed = run.communicate(timeout=900)[0]  # which is less than the client's patience
            assert run.returncode and "Traceback" not in printed
            monkeypatch.setattr(servers, "PATIENCE_SECONDS", 0.01)
            with pytest.raises(GsqflowError, match="has answered nothing"):
                Client(Server(url=url, model="m")).choices([ASKED | {"seed": 1}])
        finally:
            over.set()


def test_no_key_is_sent_that_the_config_does_not_name(tmp_path, monkeypatch):
    model, tokenizer = stock_load(make_model(tmp_path / "model", layers=1)), make_tokenizer()
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("OPENAI_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, KEY)
    tasks = write_tasks(tmp_path, model, tokenizer) | {"limit": 1}
    with serving(model, tokenizer) as (url, requests):
        asking = tasks | {"base_server": {"url": url, "model": "m"}}
        scores = Direct.around(tmp_path, eval=asking, **UNTRAINED).finish().tasks()
    assert list(scores["original"]) == [1, 1, 1] and {key for _, key, _ in requests} == {None}


def test_a_key_follows_no_redirect_and_goes_to_no_proxy(monkeypatch):
    monkeypatch.setenv("OUR_KEY", KEY + "\n")
    with serving(words, make_tokenizer()) as (elsewhere, strayed):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", elsewhere.removesuffix("/v1"))
        moved = refusal(307, "Moved", Location=f"{elsewhere}/completions")
        with serving(words, None, fault=lambda _: moved) as (url, requests):
            client = Client(Server(url=url, model="m", api_key_env="OUR_KEY"))
            with pytest.raises(GsqflowError, match="a redirect"):
                client.choices([ASKED])
    assert [key for _, key, _ in requests] == [f"Bearer {KEY}"] and not strayed


def test_a_key_is_never_set_for_plain_http_beyond_loopback(tokenizer, tmp_path, monkeypatch):
    """Only the config is read, so nothing is sent to these addresses."""
    for url in ("http://gpu.invalid/v1", "http://localhost.invalid/v1", "http://192.0.2.1:80/v1"):
        with pytest.raises(GsqflowError, match="plain HTTP"):
            chatting(tmp_path, url, api_key_env="OUR_KEY").survey()
    for url in ("https://gpu.invalid/v1", "http://localhost:1/v1", "http://[::1]:1/v1"):
        server = Server(url=url, model="m", api_key_env="OUR_KEY")
    with pytest.raises(GsqflowError, match=r"and not the key$"):
        chatting(tmp_path, url, api_key_env=KEY).survey()
    for value, message in (("", "isn't set"), (f"{KEY}\nmore", "no API key has")):
        monkeypatch.setenv("OUR_KEY", value)
        with pytest.raises(GsqflowError, match=message):
            Client(server)


def test_a_key_that_a_server_quotes_is_in_no_file_and_is_not_printed(
    tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv("OUR_KEY", KEY)
    quoting = refusal(400, f"Bad header: Bearer {KEY}")
    with serving(words, tokenizer, fault=lambda b: b.get("seed") and quoting) as (url, requests):
        project = chatting(tmp_path, url, api_key_env="OUR_KEY")
        printed = project.gsqflow("run", ok=False)
    assert {key for _, key, _ in requests} == {f"Bearer {KEY}"}
    files = contents(project.folder)
    assert b"Bearer [key]" in files[f"{project.output.name}/report.html"] and KEY not in printed
    assert not [name for name, data in files.items() if KEY.encode() in data]

    with serving(words, None, fault=lambda _: refusal(401, f"Wrong: {KEY[:9]}***")) as (url, _):
        for name, advice in (("OUR_KEY", "refuses the key in OUR_KEY.$"), (None, "api_key_env")):
            with pytest.raises(GsqflowError, match=advice):
                Client(Server(url=url, model="m", api_key_env=name)).probe(ASKED)


def test_a_task_that_a_server_cannot_do_is_refused_before_any_layer(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    model, tokenizer = stock_load(tmp_path / "model"), make_wide_model(tmp_path / "twin", layers=1)
    pick, go_on = write_tasks(tmp_path, model, tokenizer)["tasks"]

    def preflight(url, export="hf", **asking):
        asking["server"] = {"url": url, "model": "m"}
        quant = {"bits": 4, "format": "q4_0"} if export == "gguf" else {}
        Direct.around(tmp_path, eval=asking, export=export, quant=quant).finish("preflight")

    with serving(model, tokenizer, "llama-server") as (url, _):
        preflight(url, tasks=go_on, answers="answers.json")
        with pytest.raises(GsqflowError, match="gives no log-probabilities"):
            preflight(url, tasks=[go_on, pick])
    with serving(words, tokenizer, "ollama") as (url, _):
        with pytest.raises(GsqflowError, match="reasons although"):
            preflight(url, answers="answers.json")
        with pytest.raises(GsqflowError, match="Ollama doesn't"):
            preflight(url, tasks=go_on)
    preflight(url, tasks=pick)  # it may be started once there is an export
    preflight(url, "gguf", tasks=go_on)
    with pytest.raises(GsqflowError, match="the only export is a GGUF file"):
        preflight(url, "gguf", tasks=pick)


def test_a_question_is_asked_again_unless_the_model_itself_was_at_fault():
    faults = [choosing("half", "abort"), None, UNPARSED, *3 * [refusal(500, "Died")]]
    with serving(words, make_tokenizer(), fault=lambda _: faults.pop(0)) as (url, _):
        client = Client(Server(url=url, model="m"))
        assert client.answers([ASKED])[0]["text"] == words("", {})[:4]
        assert client.answers([ASKED])[0]["text"] == "" and client.unparsed == 1
        with pytest.raises(BadReply, match="Died"):
            client.answers([ASKED])
    assert not faults


@contextmanager
def llama_server(gguf, log):
    if not shutil.which("llama-server"):
        lacking("llama-server isn't on PATH")
    address = f"127.0.0.1:{(port := free_port())}"
    options = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--ctx-size", "2048"]
    with (
        log.open("w") as file,
        subprocess.Popen(
            ["llama-server", "--model", gguf, "--api-key", KEY, *options], stdout=file, stderr=file
        ) as process,
    ):
        try:
            while not re.search("server is listening", log.read_text(errors="replace")):
                assert process.poll() is None, log.read_text(errors="replace")[-3000:]
                time.sleep(0.05)
            yield {"url": f"http://{address}/v1", "model": "m", "api_key_env": "OUR_KEY"}
        finally:
            process.kill()


@pytest.mark.long
def test_the_real_llama_server_writes_conversations_and_is_refused_for_multiple_choice(
    tmp_path, monkeypatch
):
    tokenizer = make_wide_model(tmp_path / "model", layers=1, max_position_embeddings=1024)
    tokenizer.chat_template = TEMPLATES["chatml"]
    tokenizer.save_pretrained(tmp_path / "model")
    model = stock_load(tmp_path / "model")
    # A random model writes bytes that are no UTF-8. This one seldom does.
    texts = tokenizer.batch_decode([[token] for token in range(model.config.vocab_size)])
    unsound = [n for n, text in enumerate(texts) if not (text and text.isascii())]
    model.model.embed_tokens.weight.data[:, 0] = 4
    model.lm_head.weight.data[unsound, 0] = -8
    model.save_pretrained(tmp_path / "model")
    eight_bits = {"export": "gguf", "quant": {"bits": 8, "format": "q8_0"}, **UNTRAINED}
    project = Direct.around(tmp_path, **eight_bits)
    project.finish()
    shutil.copy(project.output / "model.gguf", tmp_path)
    pick, go_on = write_tasks(tmp_path, model, tokenizer)["tasks"]
    monkeypatch.setenv("OUR_KEY", KEY)

    with llama_server(tmp_path / "model.gguf", tmp_path / "server.log") as server:
        chat = {"data": CHAT | {"length": 96}, "self_chat": {"server": server}, **eight_bits}
        project.configure(eval={"tasks": go_on, "base_server": server}, **chat)
        run = project.finish()
        assert len(run.tokens()) == 8 and run.tasks()["original"].item() > 0.5
        assert all(each["messages"][-1]["content"] for each in written(project))

        project.configure(eval={"tasks": pick, "base_server": server}, **chat)
        with pytest.raises(GsqflowError, match="gives no log-probabilities"):
            project.finish("preflight")

        # Forced to write a special token, it shows that only as the writer asks it to.
        client, forced = Client(Server(**server)), {"logit_bias": [[0, 100]]}
        assert client.choices([ASKED | forced])[0]["text"] == ""
        (writer := ServerWriter(client, [END]))._extensions |= forced
        (reply,) = writer.write([Request([1, 2], 4, 0)], 1.0, [], lambda _: None)
        assert reply.text == END
