"""Short chat templates in the shapes of six families'. `$` stands for the end token."""

from support.tiny import END

_LAST_USER = (
    "{% set ns = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.user = loop.index0 %}{% endif %}{% endfor %}"
)
_NAMES = "{% for t in tools or [] %}<def>{{ t.function.name }}</def>{% endfor %}"
_EACH = "{% for m in messages %}"
_SHAPES = {
    # Only the last turn has a block of reasoning, which the prompt opens. Arguments are walked.
    "qwen": _LAST_USER + _NAMES + _EACH + "<{{ m.role }}>"
    "{% if m.role == 'assistant' and loop.index0 > ns.user %}"
    "<think> {{ m.reasoning_content }} </think> {% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<call {{ c.function.name }}"
    "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}>{% endfor %}$"
    "{% endfor %}{% if add_generation_prompt %}<assistant><think> {% endif %}",
    # Thinking is switched on at the top, and written only before a call. Results join a turn.
    "gemma": _LAST_USER + "{% if enable_thinking %}<on>{% endif %}" + _NAMES + _EACH
    + "{% if m.role == 'tool' %}{{ m.content }}<result|>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|{{ m.role }}>{% endif %}"
    "{% if m.reasoning and m.tool_calls and loop.index0 > ns.user %}"
    "<|mind>thought {{ m.reasoning }}<mind|>{% endif %}"
    "{% for c in m.tool_calls %}<|call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments | dictsort %}:{{ k }}:{{ v }}{% endfor %}<call|>"
    "{% endfor %}{{ m.content | trim }}${% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant>"
    "{% if not enable_thinking %}<|mind>thought <mind|>{% endif %}{% endif %}",
    # Reasoning is a message of its own. A call takes either that or words.
    "gpt_oss": _NAMES + _EACH + "{% if m.role != 'assistant' %}"
    "<from>{{ m.role }}<says>{{ m.content }}<over>{% else %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if m.thinking and loop.last %}<from>assistant<on>analysis<says>{{ m.thinking }}<over>"
    "{% endif %}<from>assistant{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}"
    "<says>{{ m.tool_calls[0].function.arguments | tojson }}$"
    "{% else %}<on>final<says>{{ m.content }}{{ '$' if loop.last else '<over>' }}{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<from>assistant{% endif %}",
    # Reasoning is a block of the content, ids have nine characters, and no answer may be empty.
    "mistral": _NAMES + _EACH + "{% if m.role == 'assistant' %}"
    "{% if not m.content and not m.tool_calls %}{{ raise_exception('empty') }}{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
    "{{ '[MIND]' + b.thinking + '[/MIND]' if b.type == 'thinking' else b.text }}{% endfor %}"
    "{% endif %}{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    "[CALL]{{ c.function.name }} {{ c.id }} {{ c.function.arguments | tojson }}{% endfor %}$"
    "{% elif m.role == 'tool' %}[tool]{{ m.tool_call_id }} {{ m.content }}[/tool]"
    "{% else %}[{{ m.role }}]{{ m.content }}[/{{ m.role }}]{% endif %}{% endfor %}",
    # No reasoning is written, and a lone closing mark says so. Arguments are text.
    "deepseek": _EACH + "{% if m.role == 'assistant' %}"
    "{% if loop.previtem.role == 'user' %}<Bot></think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}"
    "{{ '<call>' + c.function.name + '<sep>' + c.function.arguments }}{% endfor %}$"
    "{% elif m.role == 'tool' %}<out>{{ m.content }}</out>"
    "{% else %}{{ '<User>' if m.role == 'user' else '' }}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<Bot>{{ '<think>' if thinking else '</think>' }}{% endif %}",
    # The next role's mark ends an answer. The prompt opens reasoning, and old turns only close it.
    "glm": _LAST_USER + _NAMES + _EACH + "{{ '$' if m.role == 'tool' else '<|' + m.role + '|>' }}"
    "{% if m.role == 'assistant' %}{% if m.reasoning_content and loop.index0 > ns.user %}"
    "<think>{{ m.reasoning_content }}{% endif %}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %}<key>{{ k }}<value>{{ v }}{% endfor %}</call>"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{% endif %}",
}  # fmt: skip
SHAPES = {name: template.replace("$", END) for name, template in _SHAPES.items()}
