"""Answers, reasoning and windows of conversations, under templates in the styles of real ones."""

import json
import random
import re

import pytest
from support.chats import TEMPLATES, THINKING, chat_tokenizer
from support.tiny import END
from transformers import ByT5Tokenizer

from gsqflow.errors import GsqflowError
from gsqflow.methods.self_chat.transcript import windows_of
from gsqflow.text.chat import apply_template, render_chat
from gsqflow.text.marks import ASKED
from gsqflow.text.prompts import read_prompts
from gsqflow.text.turns import Turns


def conversation(source, turns):
    """Only answers have digits, and nothing else."""
    messages = [{"role": "system", "content": "S" * source.randint(1, 7)}]
    for _ in range(turns):
        messages.append({"role": "user", "content": "Q" * source.randint(1, 20)})
        messages.append({"role": "assistant", "content": "7" * source.randint(1, 40)})
    return messages


@pytest.mark.parametrize("style", TEMPLATES)
def test_windows_start_with_a_conversation_and_only_answers_are_scored(style, tmp_path):
    source, tokenizer = random.Random(style), chat_tokenizer(tmp_path, TEMPLATES[style])
    chats = [conversation(source, source.randint(1, 4)) for _ in range(40)]
    texts = [render_chat(tokenizer, each, {}) for each in chats]
    windows = list(windows_of([json.dumps({"messages": each}) for each in chats], tokenizer, 120))
    assert 15 < len(windows) < 40
    for window in windows:
        text = tokenizer.decode(window.tokens)
        assert len(window.tokens) == 120 and any(text.startswith(each[:100]) for each in texts)
        scored = tokenizer.decode(window.tokens[~window.unscored])
        assert scored.count("7") == text.count("7") and not set(scored) & set("QS")
        assert re.fullmatch(rf"(7|\s|{re.escape(END)})+", scored)
        assert scored.count(END) == text.count(f"7{END}")


@pytest.mark.parametrize(
    ("template", "written", "reasoning", "content"),
    [
        (TEMPLATES["chatml"], "It is.", None, "It is."),
        (TEMPLATES["chatml"], "<think>\nso\n</think>\n\nIt is.", "so", "It is."),
        (THINKING, "so</r> It is.", "so", "It is."),
        (THINKING, "so, and on", "so, and on", ""),
    ],
)
def test_reasoning_is_told_from_the_answer(template, written, reasoning, content, tmp_path):
    tokenizer = chat_tokenizer(tmp_path, template)
    prompt = apply_template(tokenizer, ASKED, add_generation_prompt=True)
    message = Turns(tokenizer).as_message(prompt, written)
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "one?\r\n\r\n two \r\none?"),
        ("a.csv", "id,Question\n1,one?\n2,two\n"),
        ("a.json", '["one?", "two"]'),
        (
            "a.jsonl",
            "\n".join(
                json.dumps(
                    {
                        "messages": [
                            {"role": "user", "content": each},
                            {"role": "assistant", "content": "A"},
                        ]
                    }
                )
                for each in ("one?", "two")
            ),
        ),
    ],
)
def test_prompts_are_read_from_any_kind_of_file(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == ["one?", "two"]
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(GsqflowError, match="holds no prompt"):
        read_prompts(tmp_path / "empty.txt")


def test_answers_are_found_with_a_tokenizer_that_gives_no_offsets(tmp_path):
    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = TEMPLATES["plain"]
    tokenizer.name_or_path = chat_tokenizer(tmp_path, None).name_or_path
    lines = [json.dumps({"messages": conversation(random.Random(0), 4)})]
    (window,) = windows_of(lines, tokenizer, 100)
    assert set(tokenizer.decode(window.tokens[~window.unscored])) == set("7 ")
