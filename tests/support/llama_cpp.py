"""llama.cpp's own programs, from PATH, and a model that is wide enough for K-quants."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from support.needs import lacking
from support.tiny import END, make_model, make_text

VOCABULARY = 352  # more than any of these tokenizers has
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32, "vocab_size": VOCABULARY}
TEMPLATE = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TRAINING_TEXT = [make_text("tokenizer", 300), "in 2024 it's 1234, 2024 or 12 " * 20]


def call(program, *arguments):
    if not shutil.which(program):
        lacking(f"{program} isn't on PATH")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def hide(monkeypatch):
    """Take llama.cpp off PATH, as a made-up file needs: no build would run it."""
    folders = [each for each in os.get_exec_path() if not shutil.which("llama-tokenize", path=each)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


def describe(writer, model):
    """Give a made-up file of a model the metadata that no file does without."""
    config = json.loads((model / "config.json").read_text())
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    names = {number: name for name, number in tokenizer.get_vocab().items()}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_token_list([names.get(n, f"[{n}]") for n in range(config["vocab_size"])])


def planned_types(gguf, mix):
    """Return the type that llama-quantize would give each matrix."""
    command = ["llama-quantize", "--dry-run", gguf, mix]
    printed = subprocess.run(command, capture_output=True, errors="replace").stderr
    return dict(re.findall(r"\] (\S+) +- .* -> .*\((\w+)\)", printed.lower()))


def tokenize(gguf, text):
    return json.loads(call("llama-tokenize", "-m", gguf, "-p", text, "--ids", "--log-disable"))


def stop_tokens(gguf):
    command = ["llama-tokenize", "-m", gguf, "-p", "a"]
    printed = subprocess.run(command, capture_output=True, errors="replace").stderr
    return {int(number) for number in re.findall(r"EOG token\s*= (\d+)", printed)}


def log_chances(gguf, text_file, length=64, chunks=2):
    """Return the windows that llama.cpp scores, and the log-chances in their second halves."""
    dump = gguf.with_suffix(".logits")
    sizes = "-c", length, "-b", length, "--chunks", chunks, "-t", 1
    call("llama-perplexity", "-m", gguf, "-f", text_file, *sizes, "--save-all-logits", dump)
    data = dump.read_bytes()
    _, vocabulary, chunks = np.frombuffer(data, "<i4", 3, 8)
    windows = np.frombuffer(data, "<i4", length * chunks, 20)
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary)])
    rows = np.frombuffer(data, row, offset=20 + windows.nbytes)
    values = rows["least"][:, None] + rows["step"][:, None] * rows["steps"]
    return torch.tensor(windows).view(chunks, length).long(), torch.tensor(values).view(
        chunks, -1, vocabulary
    )


def byte_level(kind):
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt-2", "smollm"))
    first = {
        "gpt-2": [],
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "llama-bpe": [
            pre_tokenizers.Split(Regex(PATTERN.replace("DIGITS", r"\p{N}{1,3}")), "isolated")
        ],
        "qwen2": [pre_tokenizers.Split(Regex(PATTERN.replace("DIGITS", r"\p{N}")), "isolated")],
        "unknown": [pre_tokenizers.Punctuation()],
    }[kind]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, plain])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TRAINING_TEXT, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def sentence_piece():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(
        TRAINING_TEXT, trainers.BpeTrainer(vocab_size=80, show_progress=False)
    )
    learnt = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *learnt["vocab"]]
    vocabulary, merges = {t: n for n, t in enumerate(tokens)}, list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks)


def make_wide_model(folder, family="llama", splitter="llama-bpe", layers=2, **changes):
    make_model(folder, family, layers, **WIDE | {"initializer_range": 0.06} | changes)
    tokenizer = sentence_piece() if splitter == "sentencepiece" else byte_level(splitter)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer
