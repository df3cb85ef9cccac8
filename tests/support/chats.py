"""Short chat templates, each with a trait of a real family's."""

from support.tiny import END, make_model, make_tokenizer

EACH = "{% for m in messages %}"
TEMPLATES = {
    "chatml": EACH + "<{{ m.role }}>\n{{ m.content }}" + END + "\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}",
    # The user's turn ends in what opens the answer.
    "brackets": EACH + "{% if m.role == 'assistant' %}{{ m.content }}" + END + "{% else %}"
    "[{{ m.role }}]{{ m.content }}[/{{ m.role }}]{% endif %}{% endfor %}",
    # No token ends an answer.
    "plain": EACH + "{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
}
# It opens the reasoning itself, and knows of tools.
THINKING = (
    "{% for tool in tools or [] %}<tool>{{ tool.function.name }}{% endfor %}"
    + EACH
    + "<{{ m.role }}>"
    "{% if m.reasoning_content %}<r>{{ m.reasoning_content }}</r>{% endif %}{{ m.content }}"
    + END
    + "{% endfor %}{% if add_generation_prompt %}<assistant><r>{% endif %}"
)


def chat_tokenizer(folder, template):
    """It reads its end tokens from a model's folder."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template, tokenizer.name_or_path = template, str(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    return tokenizer


def make_chat_model(folder, template=TEMPLATES["chatml"], **changes):
    make_model(folder, **{"layers": 1, "max_position_embeddings": 1024} | changes)
    chat_tokenizer(folder, template).save_pretrained(folder)
    return folder
