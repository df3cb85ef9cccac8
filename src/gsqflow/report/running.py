"""What a card tells those who will run an export: which to take, how, and with what prompts."""

import re
from itertools import chain

from gsqflow import display
from gsqflow.export.declarations import GGUF
from gsqflow.formats.table import REPACKED, TYPE_NAMES
from gsqflow.gguf.names import TABLE_NAMES
from gsqflow.planning.resolve.engine_memory import engine_memory
from gsqflow.report import facts, weights
from gsqflow.report.go_template import DATE, around
from gsqflow.report.markdown import Code, escaped, fenced, table
from gsqflow.report.ollama import marks_of
from gsqflow.report.release_files import Offer, model_stem

USUAL_CONTEXT = 8192
SLOTS = {"system": "{system_prompt}", "user": "{prompt}"}


def which_file(ggufs: list[Offer], are_comparable: bool) -> list[str]:
    """`ggufs` are a release's, from the smallest to the largest."""
    spec = ggufs[-1].work.plan.spec
    usual = min(USUAL_CONTEXT, spec.model.shape.positions or USUAL_CONTEXT)
    context = spec.config.fit.context if spec.config.fit else usual
    besides = engine_memory(spec.model.shape, spec.model.folder, context).total
    rows = [("File", f"Memory for {context:,} tokens", "Flags for llama-server")]
    for offer in ggufs:
        memory = display.size(_loaded_bytes(offer) + besides)
        rows.append((Code(offer.name), memory, Code(hub_flags(offer, ggufs))))
    advice = f"Take {ggufs[0].name}, which is the only size here."
    if len(ggufs) > 1:
        advice = "Take the largest file that fits in your memory, or in your GPU's for full speed."
    if beaten := [offer.name for offer in _beaten(ggufs) if are_comparable]:
        advice += f" Pass over {' and '.join(beaten)}, since a smaller file has a lower KL."
    note = f"The memory is projected for `llama-server --ctx-size {context}`."
    if any(offer.work.plan.config.chooses_types for offer in ggufs):
        note += (
            " gsqflow chose each tensor's type for the size, so a name's type gives only the class "
            "of size, and not llama-quantize's mix."
        )
    return ["## Which file to take", escaped(advice), table(rows), note]


def _loaded_bytes(offer: Offer) -> int:
    """llama.cpp keeps a second copy of a tied head in a type that it repacks."""
    tensors = weights.exported_header(offer.work).tensors
    head = tensors[TABLE_NAMES["embedding"]]
    is_copied = TABLE_NAMES["head"] not in tensors and TYPE_NAMES.get(head.type_number) in REPACKED
    return facts.export_sizes(offer.work, GGUF)["model_bytes"] + head.size * is_copied


def _beaten(ggufs: list[Offer]) -> list[Offer]:
    kls = [facts.export_scores(offer.work, GGUF)["kl"] for offer in ggufs]
    return [offer for n, offer in enumerate(ggufs) if kls[n] > min(kls[: n + 1])]


def hub_flags(offer: Offer, ggufs: list[Offer]) -> str:
    """Name the file by its tag, unless llama.cpp's search for that would find another too."""
    tag = offer.stem.removeprefix(f"{model_stem(offer.work)}-")
    found = [each for each in ggufs if re.search(f"{tag}[.-]", each.entry_point, re.IGNORECASE)]
    if len(found) > 1:
        return f"-hf {offer.repo} --hf-file {offer.entry_point}"
    return f"-hf {offer.repo}:{tag}"


def context_flag(offer: Offer) -> str:
    """Without it, llama.cpp may take a longer context than `fit` has left room for."""
    fit = offer.work.plan.config.fit
    return f" --ctx-size {fit.context}" if fit else ""


def mlx_commands(offer: Offer) -> list[str]:
    """mlx-lm fetches a repository's top folder by itself, and no other."""
    lines, model = ["pip install mlx-lm"], offer.entry_point
    if offer.is_released and offer.path:
        lines.append(f"hf download {offer.repo} --include '{offer.path}*' --local-dir .")
    elif offer.is_released:
        model = offer.repo
    generate = f"mlx_lm.generate --model {model} --prompt 'The capital of France is'"
    return [*lines, generate, offer.export.command.format(path=model)]


def checks(offers: list[Offer]) -> str:
    """Say which builds of their one engine have run these exports."""
    export, kind = offers[0].export, "folder" if offers[0].export.is_folder else "file"
    checked = [facts.metrics_of(offer.work, "evaluate").get(export.check) for offer in offers]
    if unchecked := [offer.name for offer, check in zip(offers, checked, strict=True) if not check]:
        verb = "haven't" if len(unchecked) > 1 else "hasn't"
        return escaped(f"{' and '.join(unchecked)} {verb} been checked in {export.engine}.")
    builds = dict.fromkeys(facts.engine_name(export, check) for check in checked if check)
    worst = max(check["kl"] for check in checked if check)
    return escaped(
        f"{'Each' if len(offers) > 1 else 'The'} {kind} was checked in {' or '.join(builds)}, "
        f"whose logits agree with those that were scored, at a KL of at most {worst:.1g}."
    )


def prompt_format(offer: Offer) -> list[str]:
    header = weights.exported_header(offer.work)
    if not (template := header.values.get("tokenizer.chat_template")):
        return ["## Prompt format", "This model has no chat template. Give it text to go on from."]
    sections = ["## Prompt format", "The file holds the chat template, which llama.cpp applies."]
    for roles in (["system", "user"], ["user"]):
        if pieces := around(template, marks_of(header), roles):
            slots = [*(SLOTS[role] for role in roles), "\n"]
            text = "".join(chain(*zip(pieces, slots, strict=True))).replace(DATE, "{date}")
            return [*sections, fenced("text", text)]
    return sections
