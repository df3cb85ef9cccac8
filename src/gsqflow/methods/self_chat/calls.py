"""Finding a tool call in what the model wrote, by the form that its template gives a call."""

import json
import re
from contextlib import suppress
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.methods.self_chat.subjects import Tool
from gsqflow.text.chat import apply_template
from gsqflow.text.marks import ASKED, FIRST
from gsqflow.text.messages import Message, with_calls_as
from gsqflow.text.turns import Turns

CALL_ID = "call00001"  # Mistral's templates take only nine letters and digits
_PROBED, _VALUE = Tool("probed_tool", "A tool.", ("probed_key",), (), {}), "probed_value"
_MARK = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|\S")


class CallReader:
    def __init__(self, tokenizer: Any, turns: Turns) -> None:
        (key,), written = _PROBED.parameters, ""
        call = {"role": "assistant", "content": "", "tool_calls": [_call(_PROBED, {key: _VALUE})]}
        with suppress(GsqflowError):  # the template refuses calls
            text, among_words = (
                apply_template(tokenizer, [*ASKED, message], [_PROBED.definition])
                for message in (call, with_calls_as(None, call))
            )
            if text != among_words:  # or else the form is ours, and not the template's
                written = text.rpartition(FIRST)[2].removeprefix(turns.marks.after_user)
        for empty in turns.marks.reasoning.empty:
            written = written.removeprefix(empty)
        form = re.match(rf"(.*?){_PROBED.name}.*?{key}(.*?){_VALUE}\s*(\S)", written, re.DOTALL)
        self.has_form = form is not None
        opening, self._before_value, self._after_value = form.groups() if form else ("", "", "")
        # Only its first mark, since gpt-oss orders the rest otherwise than its template does.
        self._opening = "".join(_MARK.findall(opening)[:1])

    def with_call(self, answer: Message, tool: Tool) -> Message:
        """Move a call of `tool` from an answer's words to its `tool_calls`, if there is one.

        A template takes a tool's result only behind a call that it has written itself.
        """
        words = answer["content"]
        start = words.rfind(self._opening, 0, max(0, words.rfind(tool.name)))
        if not self.has_form or tool.name not in words or start < 0:
            return answer
        arguments = {key: self._value(key, words[start:]) for key in tool.parameters}
        if None in arguments.values():
            return answer
        before = re.split(r"<\||" + re.escape(self._opening), words[:start])[0].strip()
        return answer | {"content": before, "tool_calls": [_call(tool, arguments)]}

    def _value(self, key: str, call: str) -> str | None:
        between = r"\s*".join(map(re.escape, "".join(self._before_value.split())))
        end = re.escape(self._after_value)
        if not (found := re.search(rf"\b{key}\s*{between}((?:\\.|[^\\])*?){end}", call, re.DOTALL)):
            return None
        with suppress(ValueError):
            return json.loads(f'"{found[1]}"') if self._after_value == '"' else found[1].strip()
        return None


def _call(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    function = {"name": tool.name, "arguments": arguments}
    return {"id": CALL_ID, "type": "function", "function": function}
