"""What conversations are about. The model finishes each message from its first few words."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: tuple[str, ...]
    openings: tuple[str, ...]
    result: dict[str, Any]

    @property
    def definition(self) -> dict[str, Any]:
        described = {name: {"type": "string", "description": name} for name in self.parameters}
        schema = {"type": "object", "properties": described, "required": list(self.parameters)}
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Start:
    subject: str
    opening: str
    follow_up: str | None = None  # the opening of a second message
    tool: Tool | None = None


CHAT = (
    *("What is the difference between", "How do I", "Why do", "Explain how", "Who was"),
    *("Write a short story about", "Write an email to", "Give me three tips for", "Describe the"),
    *("I'm planning a trip to", "I have been feeling", "Summarize the history of", "Is it true"),
    *("What are the pros and cons of", "Rewrite this sentence to be", "Write a poem about"),
)
MATHEMATICS = (
    *("Solve the equation", "What is the probability that", "Find the area of", "Prove that"),
    *("A train travels", "A shop sells", "Calculate the derivative of", "How many ways"),
    *("Simplify the expression", "If the sum of two numbers is", "What is 15% of", "A class has"),
)
CODE = (
    *("Write a Python function that", "Write a Python class that", "Write a bash script to"),
    *("Write a JavaScript function that", "Write a SQL query that", "In C++, how do I"),
    *("Implement in Java a", "Write unit tests for a function that", "In Rust, how can I"),
    *("Why does this code fail?\n\n```python\ndef", "Using Python's standard library, how do I"),
)
LANGUAGES = (
    *("Explique-moi pourquoi", "¿Cuál es la mejor manera de", "Wie funktioniert", "请解释一下"),
    *("Scrivi un breve testo su", "Qual é a diferença entre", "Объясни, почему", "日本の"),
    *("한국에서 가장", "ما هو الفرق بين", "भारत में सबसे", 'Translate into German: "'),
)
FOLLOW_UPS = ("Why", "Can you", "What if", "Thanks. Now", "How would")
TOOLS = (
    Tool(
        "get_weather",
        "Get the current weather in a city.",
        ("city",),
        ("What is the weather like in", "Do I need an umbrella in"),
        {"celsius": 14, "sky": "light rain"},
    ),
    Tool(
        "search_files",
        "List the files that contain a text.",
        ("text", "folder"),
        ("Find all files that mention", "Which of my documents contain"),
        {"files": ["notes/plan.md", "src/main.py"]},
    ),
    Tool(
        "add_event",
        "Add an event to the calendar.",
        ("title", "date"),
        ("Put a meeting in my calendar for", "Remind me on Friday to"),
        {"status": "created", "id": 4182},
    ),
    Tool(
        "exchange_rate",
        "Get the rate from one currency to another.",
        ("source", "target"),
        ("How many euros is", "Convert 250 dollars to"),
        {"rate": 0.92},
    ),
)
OPENINGS = {"chat": CHAT, "mathematics": MATHEMATICS, "code": CODE, "languages": LANGUAGES}
# Conversations take these in turn, so that even a few cover them all.
SUBJECTS = ("chat", "code", "mathematics", "languages", "tools", "chat", "code", "chat")


def start_of(number: int, seed: int) -> Start:
    subject, random = SUBJECTS[number % len(SUBJECTS)], np.random.default_rng(seed)
    if subject == "tools":
        tool = TOOLS[random.integers(len(TOOLS))]
        return Start(subject, str(random.choice(tool.openings)), tool=tool)
    goes_on = subject != "languages" and random.random() < 0.5
    follow_up = str(random.choice(FOLLOW_UPS)) if goes_on else None
    return Start(subject, str(random.choice(OPENINGS[subject])), follow_up)
