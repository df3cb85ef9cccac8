"""What a release gives Ollama, and what a real one makes of it."""

import json
import shlex
from contextlib import chdir

import pytest
from huggingface_hub import ModelCard
from support import llama_cpp
from support.gguf_files import around
from support.needs import lacking
from support.ollama import serving
from support.project import NO_QUANT
from support.tiny import END, make_model, rewrite

from gsqflow.report import ollama
from gsqflow.report.go_template import go_template
from gsqflow.report.release import write_release

TURN, OTHER_END = "<|im_end|>", "<|endoftext|>"
PLAIN = (
    "{% for turn in messages %}{% if loop.first and turn.role != 'system' %}"
    '#system\nBe\u00a0"kind".<|im_end|>\n{% endif %}'
    "#{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}#assistant\n{% endif %}"
)
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + PLAIN
THINKING = PLAIN + "{{ '<think>' if enable_thinking is not false else '<think></think>' }}"
# As in gpt-oss, whose marks in a Go template would turn on a parser that then needs Go's tools.
CHANNELS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for turn in messages %}"
    "{% if turn.thinking %}<|start|>analysis{{ turn.thinking }}<|end|>{% endif %}"
    "<|start|>{{ turn.role }}{{ turn.content }}"
    "{{ '<|return|>' if loop.last and turn.role == 'assistant' else '<|end|>' }}{% endfor %}"
)
NUMBERED = "{% for turn in messages %}{{ loop.index }}: {{ turn.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]


def make_chat_model(folder, template, family="qwen3"):
    """Return the tokenizer of a model whose every answer is the second of its end tokens."""
    make_model(folder, family, 1, vocab_size=llama_cpp.VOCABULARY, max_position_embeddings=512)
    tokenizer = llama_cpp.byte_level("qwen2")
    tokenizer.add_special_tokens({"additional_special_tokens": [TURN, OTHER_END]})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids([END, OTHER_END])
    settings = {"eos_token_id": ends, "do_sample": True, "temperature": 0.6, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(settings))

    def answer_at_once(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 4
        tensors["lm_head.weight"][ends[1], 0] = 2

    rewrite(folder, answer_at_once)
    return tokenizer


def release(folder, **changes):
    quick = {"init": "rtn", "gumbel": {"steps": 0}, "export": "gguf"}
    project = around(folder, **quick | {"quant": NO_QUANT["quant"] | {"format": "q8_0"}} | changes)
    project.finish()
    with chdir(folder):
        write_release(project.output, {"": project.survey()})
    return project.output / "release"


@pytest.mark.parametrize(
    ("template", "kind", "needs_newer", "from_hub", "turn_end"),
    [
        (PLAIN, "translated", False, True, [TURN]),
        (WITH_TOOLS, "translated", True, True, [TURN]),
        (THINKING, ollama.TOO_OLD, True, True, [TURN]),
        (CHANNELS, ollama.TOO_OLD, True, False, ["<|return|>"]),
        (NUMBERED, None, True, False, []),
        (None, "{{ .Prompt }}", False, True, []),
    ],
    ids=["plain", "tools", "thinking", "channels", "irregular", "none"],
)
def test_ollama_gets_every_stop_and_no_template_that_takes_something_away(
    tmp_path, template, kind, needs_newer, from_hub, turn_end
):
    make_chat_model(tmp_path / "model", template)
    folder = release(tmp_path)
    modelfile, card = ((folder / name).read_text() for name in ("Modelfile", "README.md"))
    parameters = json.loads((folder / "params").read_text())
    stops = parameters.pop("stop")
    assert sorted(stops) == sorted([END, OTHER_END, *turn_end])
    assert parameters == {"temperature": 0.6, "top_k": 20}
    lines = {*(f'PARAMETER stop "{stop}"' for stop in stops), "PARAMETER top_k 20"}
    assert lines <= set(modelfile.splitlines())

    if kind:
        given = (folder / "template").read_text()
        assert f'TEMPLATE """{given}"""' in modelfile
        assert "#assistant" in given if kind == "translated" else given == kind
    else:
        assert "TEMPLATE" not in modelfile and not (folder / "template").exists()
    assert ("\nREQUIRES 0.30.11\n" in modelfile) == ("Ollama 0.30.11 or" in card) == needs_newer
    assert ("ollama run hf.co/USER/REPO:model-Q8_0.gguf" in card) == from_hub


def test_a_split_file_has_a_line_for_each_part_and_isnt_offered_from_the_hub(tmp_path):
    make_chat_model(tmp_path / "model", PLAIN)
    folder = release(tmp_path, gguf={"split_size": "40kB"})
    parts = [f"FROM ./{path.name}" for path in sorted(folder.glob("*.gguf"))]
    lines = (folder / "Modelfile").read_text().splitlines()
    assert len(parts) > 1 and [line for line in lines if line.startswith("FROM")] == parts
    assert "REQUIRES 0.30.11" in lines and "hf.co" not in (folder / "README.md").read_text()


def test_a_type_that_ollama_refuses_isnt_offered_for_it(tmp_path):
    llama_cpp.make_wide_model(tmp_path / "model", layers=1)
    quant = {"bits": "ternary", "group_size": "row"}
    folder = release(tmp_path, quant=quant, include="k_proj", gguf={"avoid": []})
    card = ModelCard.load(folder / "README.md")
    assert "TQ1_0" in card.text and "ollama" not in card.content.lower()
    assert not {"Modelfile", "template", "params"} & {path.name for path in folder.iterdir()}


def test_a_chat_template_is_translated_only_if_its_turns_are_all_alike():
    dated = go_template("On {{ strftime_now('%d %b') }}: " + PLAIN, {})
    assert '{{ "On " }}{{ currentDate }}{{ ": #system' in dated and '"""' not in dated
    after_system = "{{ '!' if messages[0].role == 'system' }}"
    for irregular in (NUMBERED, "{% broken", PLAIN + after_system):
        assert go_template(irregular, {}) is None


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "qwen3"])  # one for each of Ollama's two engines
def test_a_real_ollama_takes_the_originals_prompts_and_stops(tmp_path, family):
    tokenizer = make_chat_model(tmp_path / "model", PLAIN, family)
    modelfile = release(tmp_path) / "Modelfile"
    chat = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Why?"}]
    with serving(tmp_path) as server:
        server.create("ours", modelfile)
        for messages in (HELLO, chat, [{"role": "system", "content": "Be brief."}, *chat]):
            expected = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            assert server.prompt("ours", messages) == expected
        reply = server.chat("ours", HELLO)
        assert (reply["message"]["content"], reply["done_reason"]) == ("", "stop")


@pytest.mark.long
def test_an_older_ollama_refuses_a_thinking_model_and_runs_joined_parts(tmp_path):
    make_chat_model(tmp_path / "model", THINKING)
    folder = release(tmp_path, gguf={"split_size": "40kB"})
    lines = (folder / "Modelfile").read_text().splitlines()
    (merge,) = (shlex.split(line[2:]) for line in lines if "--merge" in line)
    with chdir(folder):
        llama_cpp.call(*merge)
    others = (line for line in lines if not line.startswith("FROM"))
    (folder / "joined").write_text("\n".join([f"FROM ./{merge[-1]}", *others]))
    with serving(tmp_path) as server:
        if not server.call("GET", "/api/version")["version"].startswith("0.24."):
            lacking("the ollama on PATH isn't 0.24")
        server.create("joined", folder / "joined")
        assert "needs Ollama 0.30.11 or later" in server.chat("joined", HELLO)["error"]


@pytest.mark.parametrize("start", ["{{ bos_token }}", "<s>"])
def test_only_the_start_token_that_ollama_adds_is_left_out_of_a_translation(start):
    each_turn = "{% for m in messages %}{% if m.role == 'user' %}START[{{ m.content }}]"
    source = (each_turn + "{% else %}{{ m.content }}.{% endif %}{% endfor %}").replace(
        "START", start
    )
    translated = go_template(source, {"bos_token": "<s>"}, added_start="<s>")
    assert '{{- else }}{{ "[" }}' in translated and '{{ ".<s>[" }}' in translated


def test_the_word_in_a_system_prompt_is_no_thinking():
    assert not ollama.THINKING.search("I think you should give your reasoning." + PLAIN)
    assert all(map(ollama.THINKING.search, [THINKING, CHANNELS, "[THINK]", "{% if thinking %}"]))
