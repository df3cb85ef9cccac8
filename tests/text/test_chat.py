import json

import pytest
from support.tiny import make_tokenizer

from gsqflow.errors import GsqflowError
from gsqflow.text.chat import render_chat, render_in_known_marks

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
# As Qwen3 does: reasoning has its own field, and only the last turn shows it.
LAST_TURN = (
    "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.reasoning_content %}"
    "({{ m.reasoning_content }}){% endif %}{{ m.content }}{% endfor %}"
)
# As DeepSeek-R1 does: reasoning is cut from every turn.
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
CUTTING = "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role != 'user' %}{{ raise_exception('no such role') }}{% endif %}"


def render(template, turns, **record):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return render_chat(tokenizer, turns, record)


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "assistant", "content": "A", "reasoning_content": "why"},
        {
            "role": "assistant",
            "content": [{"type": "text", "text": "A"}],
            "thinking": "why",
            "name": None,
        },
        {"from": "gpt", "value": "<think>\nwhy\n</think>\n\nA"},
        {
            "from": "assistant",
            "value": "<|begin_of_thought|>\n\nwhy\n\n<|end_of_thought|>\n\n"
            "<|begin_of_solution|>\n\nA\n\n<|end_of_solution|>",
        },
    ],
)
def test_reasoning_survives_every_template(answer):
    turns, inline = [{"from": "human", "value": "Q"}, answer], "<think>\nwhy\n</think>\n\nA"
    assert render(LAST_TURN, turns, system="S") == "[system]S[user]Q[assistant](why)A"
    assert render(LAST_TURN, 2 * turns) == 2 * "[user]Q[assistant](why)A"
    for template in (PLAIN, CUTTING):
        assert render(template, turns) == f"[user]Q[assistant]{inline}"


def test_a_system_prompt_joins_the_first_turn_where_the_template_has_no_such_role():
    assert (
        render(NO_SYSTEM + PLAIN, [{"role": "user", "content": "Q"}], system="S") == "[user]S\n\nQ"
    )


@pytest.mark.parametrize(
    ("template", "turn", "message"),
    [
        (None, {"role": "user", "content": "Q"}, "has no chat template"),
        (PLAIN, {"speaker": "me", "says": "Q"}, 'needs "role" and "content"'),
        (PLAIN, {"role": "user", "says": "Q"}, 'needs "role" and "content"'),
        (NO_SYSTEM, {"role": "tool", "content": "Q"}, "refuses this conversation: no such role"),
    ],
)
def test_what_cannot_be_rendered_is_explained(template, turn, message):
    with pytest.raises(GsqflowError, match=message):
        render(template, [turn])


def test_the_date_in_a_template_is_fixed():
    assert render("{{ strftime_now('%F') }}", [{"role": "user", "content": "Q"}]) == "2025-01-01"


@pytest.mark.parametrize(
    ("empty", "filled"),
    [
        ("<think></think>", "<think>why</think>"),  # Kimi
        ("<think>\n\n</think>\n\n", "<think>\nwhy\n</think>\n\n"),
        ("</think>", "<think>why</think>"),  # DeepSeek-V3.1
    ],
)
def test_reasoning_fills_a_templates_own_empty_block(empty, filled):
    template = PLAIN.replace("]", "]{{ %r if m.role == 'assistant' else '' }}" % empty)  # noqa: UP031
    turns = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "A", "reasoning": "why"},
        {"from": "gpt", "value": "B"},
    ]
    assert render(template, turns) == f"[user]Q[assistant]{filled}A[assistant]{empty}B"


TOOLS = "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}{% for m in messages %}"
CALLS = "{% for c in m.tool_calls %}ARGUMENTS{% endfor %}{% endfor %}"
WALKING = "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"
JOINING = "{{ '' + c.function.arguments }}"
FIND, CALL = {"name": "find"}, {"name": "find", "arguments": '{"n": 1}'}


@pytest.mark.parametrize("tools", [[{"type": "function", "function": FIND}], json.dumps([FIND])])
@pytest.mark.parametrize(
    "call",
    [
        {"tool_calls": [{"type": "function", "function": CALL}]},
        {"tool_calls": json.dumps([CALL])},
        {"function_call": CALL},
    ],
)
def test_tools_and_their_calls_reach_the_template_in_the_form_that_it_takes(tools, call):
    turns = [{"role": "assistant", "content": None} | call]
    for form, expected in ((WALKING, "<find>n=1"), (JOINING, '<find>{"n": 1}')):
        assert render(TOOLS + CALLS.replace("ARGUMENTS", form), turns, tools=tools) == expected


def test_a_template_for_tools_is_chosen_where_there_are_some():
    templates, turns = {"default": "plain", "tool_use": "tools"}, [{"from": "gpt", "value": "A"}]
    assert [render(templates, turns, tools=each) for each in ("", [FIND])] == ["plain", "tools"]


@pytest.mark.parametrize(
    "template, tokens, keeps",
    [(PLAIN, [], False), (PLAIN, ["<think>", "</think>"], True), (CUTTING, [], True)],
)
def test_a_model_meets_no_marks_of_reasoning_that_it_does_not_know(template, tokens, keeps):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens(tokens)
    answer = {"role": "assistant", "content": "A", "reasoning_content": "why"}
    turns = [{"role": "user", "content": "Q"}, answer]
    assert ("why" in render_in_known_marks(tokenizer, turns, {})) == keeps
    assert "<think>\nwhy" in render_chat(tokenizer, turns, {})
