"""Local tasks whose right answers are those of a given model."""

import json

import torch
import yaml

from support.server import greedy
from support.tiny import make_text

QUESTIONS = [make_text(f"question {n}", 3) for n in range(12)]
CHOICES = ["ab", "cd", "ef", "gh"]
TOKENS = 3


@torch.no_grad()
def picks(model, tokenizer):
    def chance(question, choice):
        tokens = torch.tensor(tokenizer(f"{question} {choice}").input_ids)
        probabilities = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        return probabilities[range(len(probabilities)), tokens[1:]][-3:].sum()

    return [max(range(4), key=lambda n: chance(question, CHOICES[n])) for question in QUESTIONS]


def continuations(model, tokenizer, form="{}"):
    return [
        greedy(model, tokenizer, tokenizer(form.format(q)).input_ids, TOKENS) for q in QUESTIONS
    ]


def write_tasks(folder, model, tokenizer):
    """Return the `eval` settings for a multiple-choice task, a generation task and answers."""
    rows = zip(QUESTIONS, picks(model, tokenizer), continuations(model, tokenizer), strict=True)
    lines = (
        json.dumps({"q": q, "label": n, "choices": CHOICES, "next": text}) for q, n, text in rows
    )
    (folder / "rows.jsonl").write_text("\n".join(lines))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "doc_to_text": "q",
    }
    tasks = {
        "pick": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}],
        },
        "go_on": {
            "output_type": "generate_until",
            "doc_to_target": "next",
            "generation_kwargs": {"until": ["never"], "max_gen_toks": TOKENS, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    (folder / "tasks").mkdir()
    for name, task in tasks.items():
        (folder / f"tasks/{name}.yaml").write_text(yaml.safe_dump({"task": name} | shared | task))
    replies = continuations(model, tokenizer, "Question: {}\nAnswer:")
    pairs = (
        {"question": q, "answer": ["other", reply]}
        for q, reply in zip(QUESTIONS, replies, strict=True)
    )
    (folder / "answers.json").write_text(
        json.dumps([p for p in pairs if p["answer"][1].isprintable()])
    )
    files = [f"tasks/{name}.yaml" for name in tasks]
    return {"tasks": files, "answers": "answers.json", "answer_tokens": TOKENS}
