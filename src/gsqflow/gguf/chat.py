"""The metadata by which an engine prompts a model, samples from it and stops it.

Every exported file gets these values from here, whoever wrote its base.
"""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from gsqflow.errors import GsqflowError
from gsqflow.gguf.assembly import GgufFile, Signed
from gsqflow.gguf.splitters import SPLITTERS, splitter_of
from gsqflow.gguf.vocabulary import SPACE
from gsqflow.models.sources.tokenizer import end_tokens, generation_settings

Values = dict[str, Any]  # by their keys in a file

TOKENS, TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
ADD_BOS, ADD_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"
TEMPLATE = "tokenizer.chat_template"
# llama.cpp stops at a token of one of these names, whether or not the file says that it should.
STOP_NAMES = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>"),
)
STOP_ROLES = ("tokenizer.ggml.eom_token_id", "tokenizer.ggml.eot_token_id")  # besides `eos`
# The keys of generation_config.json for which a file has a place, with their names and types there.
SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", Signed),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
    # These are llama.cpp's own, which its converter reads there too.
    **{key: (key, float) for key in ("penalty_repeat", "xtc_probability", "xtc_threshold")},
    **{key: (key, float) for key in ("mirostat_tau", "mirostat_eta")},
    **{key: (key, Signed) for key in ("penalty_last_n", "mirostat")},
    "sequence": ("sequence", str),
}
# Those that change what is generated and have no place, with the value at which they don't.
UNHELD = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
}


def with_chat_settings(file: GgufFile, tokenizer: Any) -> GgufFile:
    """Return a file that chats as the model does in transformers, or refuse the model."""
    file = file.with_values(_added_tokens(file, tokenizer))
    tokens, prompt = file.value(TOKENS), chat_prompt(tokenizer)
    file = file.with_values(
        _splitter(file, tokenizer)
        | _space_prefix(file, tokenizer, prompt)
        | _stop_roles(file, tokenizer, tokens)
        | _marks(file, tokenizer, prompt, len(tokens))
        | _templates(file, tokenizer)
    )
    return file.with_values(_sampling(file, generation_settings(Path(tokenizer.name_or_path))))


def chat_prompt(tokenizer: Any) -> str | None:
    """Return what the model is given for a user's first message, if it has a template for that."""
    messages = [{"role": "user", "content": "Hello"}]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception:  # a template is a program, and may fail in any way or be missing
        return None


def _added_tokens(file: GgufFile, tokenizer: Any) -> Values:
    """Put in the tokens that a fine-tune has added or renamed, as to mark its turns.

    The converter misses them where it reads tokenizer.model, which is never saved anew.
    """
    tokens = file.value(TOKENS)
    types = file.value(TOKEN_TYPES, [TokenType.NORMAL] * len(tokens))
    known, changed = set(tokens), False
    for number, added in tokenizer.added_tokens_decoder.items():
        if number >= len(tokens):
            continue
        is_absent = known.isdisjoint([added.content, added.content.replace(SPACE, " ")])
        is_plain = types[number] in (TokenType.NORMAL, TokenType.UNUSED)
        if is_absent or (added.special and is_plain and tokens[number] == added.content):
            tokens[number], changed = added.content, True
            types[number] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return {TOKENS: tokens, TOKEN_TYPES: list(map(Signed, types))} if changed else {}


def _splitter(file: GgufFile, tokenizer: Any) -> Values:
    """Split text as transformers does, which for some families ignores what tokenizer.json says.

    A name that isn't known here may mean the same splitting with further rules, and so stays.
    """
    is_known = file.value("tokenizer.ggml.pre", "default") in ("default", *SPLITTERS.values())
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if file.value("tokenizer.ggml.model") != "gpt2" or not is_known or backend is None:
        return {}
    name = splitter_of(json.loads(backend.to_str()))
    return {"tokenizer.ggml.pre": name} if name else {}


def _space_prefix(file: GgufFile, tokenizer: Any, prompt: str | None) -> Values:
    """Say whether SentencePiece's text starts with a space.

    llama.cpp then puts one after each special token too, which only some tokenizers do. If a chat
    opens with such a token, that is what counts.
    """
    if file.value("tokenizer.ggml.model") != "llama":
        return {}
    marks = (added.content for added in tokenizer.added_tokens_decoder.values() if added.special)
    opening = next(filter((prompt or "").startswith, marks), "")
    pieces = tokenizer.tokenize(f"{opening}a")[bool(opening) :]
    return {"tokenizer.ggml.add_space_prefix": "".join(pieces).startswith(SPACE)}


def _stop_roles(file: GgufFile, tokenizer: Any, tokens: list[str]) -> Values:
    """Give each token that ends generation a role at which llama.cpp stops."""
    ends = [number for number in end_tokens(tokenizer) if 0 <= number < len(tokens)]
    # A converter gives these roles by the family, and so knows better which token has which.
    roles = {key: number for key in STOP_ROLES if (number := file.value(key)) in ends[1:]}
    free = [key for key in STOP_ROLES if key not in roles]
    others = [number for number in ends[1:] if number not in roles.values()]
    unknown = [number for number in others if tokens[number] not in STOP_NAMES]
    if len(unknown) > len(free):
        raise GsqflowError(
            f"export: the model stops at {', '.join(tokens[number] for number in ends)}, and a "
            "GGUF file can name only three such tokens. List fewer under eos_token_id in its "
            "generation_config.json, or set `export: hf`."
        )
    roles |= dict(zip(free, reversed(unknown or others[-1:]), strict=False))
    first = {"tokenizer.ggml.eos_token_id": ends[0]} if ends else {}
    return first | {key: roles.get(key) for key in STOP_ROLES}


def _marks(file: GgufFile, tokenizer: Any, prompt: str | None, vocabulary: int) -> Values:
    """Say which tokens llama.cpp adds, as it does to chat prompts and to plain text alike.

    transformers adds none to a chat prompt. llama.cpp drops the template's start token for its own.
    """
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    marked, plain = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    held = [[*before, *plain, *after] for before in ([], [start]) for after in ([], [end])]
    if marked not in held and not prompt:
        raise GsqflowError(
            "export: this tokenizer adds more than a start and an end token to each text, "
            "which llama.cpp can't."
        )
    if start is None or start >= vocabulary:
        return {ADD_BOS: False, ADD_EOS: False}
    adds_start = marked[0] == start
    if prompt:
        is_wanted = adds_start or file.value(ADD_BOS, False)
        adds_start = is_wanted and prompt.startswith(tokenizer.bos_token)
    return {"tokenizer.ggml.bos_token_id": start, ADD_BOS: adds_start, ADD_EOS: False}


def _templates(file: GgufFile, tokenizer: Any) -> Values:
    """Put the model's templates in the place of the file's, which stay if the model has none."""
    if not (stated := tokenizer.chat_template):
        return {}
    by_name = stated if isinstance(stated, dict) else {"default": stated}
    texts = {
        re.sub("[^A-Za-z0-9]", "_", name): _with_special_tokens(text, tokenizer)
        for name, text in by_name.items()
    }
    default = texts.pop("default", None)
    return {
        **dict.fromkeys(key for key in file.entries if key.startswith(TEMPLATE)),
        **{f"{TEMPLATE}.{name}": text for name, text in texts.items()},
        f"{TEMPLATE}s": sorted(texts) or None,
        TEMPLATE: default,
    }


def _with_special_tokens(template: str, tokenizer: Any) -> str:
    """Define the tokens that transformers passes to a template, and llama.cpp doesn't.

    llama.cpp passes only a start and an end token, and makes those up if the tokenizer has none.
    """
    tokens = dict(tokenizer.special_tokens_map)
    for name in ("bos_token", "eos_token"):
        if not tokens.pop(name, None):
            tokens[name] = ""
    lines = (
        f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}\n"
        for name, token in tokens.items()
        if re.search(rf"\b{name}\b", template)
    )
    return "".join(lines) + template


def _sampling(file: GgufFile, settings: dict[str, Any]) -> Values:
    for key, neutral in UNHELD.items():
        # A newer converter writes `suppress_tokens`, for the llama.cpp of its time.
        if settings.get(key) not in (None, [], neutral, file.value(f"tokenizer.ggml.{key}")):
            raise GsqflowError(
                f"The model generates with {key}, which a GGUF file can't hold. Delete that key "
                "from its generation_config.json, or set `export: hf`."
            )
    if settings.get("do_sample") is False:
        settings = settings | {"temperature": 0}
    return {
        f"general.sampling.{name}": kind(settings[key])
        for key, (name, kind) in SAMPLING.items()
        if settings.get(key) is not None
    }
