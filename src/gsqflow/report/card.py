"""The model card, which describes one export in the output folder, or all those of a release."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from gsqflow.config.schema import size_name
from gsqflow.config.yaml_files import front_matter
from gsqflow.export.declarations import EXPORTS, GGUF
from gsqflow.models.sources.model_files import MODEL_CARD, matching
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.resolve.spec import Spec
from gsqflow.report import baseline, facts, ollama
from gsqflow.report.public_files import public_values
from gsqflow.report.recipe import as_yaml, hub_sources, recipe_values
from gsqflow.report.release_files import Offer
from gsqflow.store.layout import CARD
from gsqflow.store.worklist import Worklist

LICENCE_KEYS = ("license", "license_name", "license_link")
TRAINED = {
    "pretrained": "trained further and then ",
    "random": "trained from random weights and then ",
}
STOCK = """from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("""
OURS = """import gsqflow

model = gsqflow.load("""


def card_of(work: Worklist, export: str) -> str:
    """Return the card that lies with one export. No card names a path or a local file."""
    return _card([Offer.in_output(work, EXPORTS[export])], (), (), None) + "\n"


def release_card(offers: list[Offer], projectors: Sequence[str]) -> dict[str, bytes]:
    """Return a release's card, and the files that it refers to: Ollama's, and any chart."""
    ggufs = [offer for offer in offers if offer.export is GGUF]
    stock = baseline.stock_scores(offer.work for offer in ggufs)
    in_ollama = ollama.setup_of(offers, next(iter(projectors), None))
    files = {name: text.encode() for name, text in in_ollama.files().items()} if in_ollama else {}
    comparison = []
    if stock and _share_their_text(ggufs):
        ours = [baseline.our_scores(offer.work, offer.path) for offer in ggufs]
        files[baseline.CHART] = baseline.chart(ours, stock, "png")
        comparison = [
            f"## {baseline.heading(stock)}",
            f"![{baseline.TITLE}]({baseline.CHART})",
            _table([baseline.COLUMNS, *baseline.rows(ours, stock)]),
            baseline.method(stock),
        ]
    card = _card(offers, comparison, projectors, in_ollama)
    return {CARD: card.encode(errors="replace")} | files


def _card(
    offers: list[Offer],
    comparison: Sequence[str],
    projectors: Sequence[str],
    in_ollama: ollama.Setup | None,
) -> str:
    """`offers` are of one base model, and go from the smallest to the largest."""
    spec, name = offers[0].work.plan.spec, _escaped(offers[0].work.plan.spec.model_name)
    commit = f" at commit {spec.model.revision}" if spec.model.revision else ""
    trained = TRAINED[spec.config.train.init] if spec.config.train else ""
    adapted = "with its LoRA adapter merged, " if spec.config.adapter == "merge" else ""
    metadata = _hub_metadata(offers, projectors)
    metadata["tags"] += ["ollama"] if in_ollama else []
    made = ", or ".join(dict.fromkeys(_made(offer.work) for offer in offers))
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {name}, {'trained and ' if trained else ''}quantized",
        f"This is {name}{commit}, {adapted}{trained}{made}.",
        _terms(spec),
        "## Sizes and scores",
        *_figures(offers),
        *_measured_on(offers),
        *_unchecked(offers),
        *comparison,
        "## Running",
        *_running(offers, projectors),
        *(_in_ollama(in_ollama) if in_ollama else ()),
        "## Recipe",
        *_recipes(offers),
    ]
    return "\n\n".join(sections) + "\n"


def _hub_metadata(offers: list[Offer], projectors: Sequence[str]) -> dict[str, Any]:
    spec = offers[0].work.plan.spec
    header = _licence(spec)
    header["pipeline_tag"] = "image-text-to-text" if projectors else "text-generation"
    if languages := front_matter(spec.model.folder / MODEL_CARD).get("language"):
        header["language"] = languages
    tags = (tag for offer in offers if offer.runs_in_engine for tag in offer.export.hub_tags)
    header["tags"] = ["gsqflow", "quantized", *dict.fromkeys(tags)]
    train = spec.config.train
    if spec.model.revision and not (train and train.init == "random"):
        relation = "finetune" if train else "quantized"
        header |= {"base_model": spec.model_name, "base_model_relation": relation}
    return header


def _made(work: Worklist) -> str:
    credit = _credit(work)
    if facts.is_a_copy(work):
        return "in a quantized file that gsqflow didn't improve, and left as it was"
    if work.plan.config.init_gguf:
        return f"in a quantized file that gsqflow refined with {credit}"
    if not work.plan.layers:
        return "written by gsqflow with its layers unquantized"
    return f"quantized by gsqflow with {credit}"


def _credit(work: Worklist) -> str:
    """Name the method by what ran. Without steps, GSQ keeps the codes that it starts from."""
    config = work.plan.config
    recipes = [config.recipe(layer) for layer in work.plan.layers]
    if config.quant.is_factored or any(each.gumbel.steps or each.gumbel.epochs for each in recipes):
        method = method_of(config).credit
    else:
        method = "GPTQ" if any(each.solves for each in recipes) else "plain rounding"
    return f"{method} and distillation" if config.distill.steps else method


def _licence(spec: Spec) -> dict[str, Any]:
    """Return what the base model's own card states."""
    values = front_matter(spec.model.folder / MODEL_CARD)
    return public_values({key: values[key] for key in LICENCE_KEYS if key in values})


def _terms(spec: Spec) -> str:
    licence = _licence(spec)
    if stated := licence.get("license_name") or licence.get("license"):
        return f"It is under the base model's licence, {_escaped(str(stated))}."
    if files := matching(spec.model.folder, ["LICENSE*"]):
        return f"It is under the base model's licence: see its {_escaped(files[0].name)}."
    return "The base model's files state no licence. Find out its terms before you share this."


def _figures(offers: list[Offer]) -> list[str]:
    """Return a table with a row for each export, and one of their further figures and tasks."""
    originals: dict[str, list[str]] = {}
    figures: list[dict[str, str]] = []
    for offer in offers:
        rows = facts.quality_rows(offer.work, offer.export)
        figures.append({label: figure for label, _, figure in rows})
        for label, original, _ in rows:
            if original not in originals.setdefault(label, []):
                originals[label].append(original)
    # Variants that were scored on different texts each have a figure for the original.
    original_figures = {label: ", ".join(values) for label, values in originals.items()}
    names = [f"The {facts.reference_name(offers[0].work)}", *(offer.name for offer in offers)]
    cells = {
        label: [column.get(label, "") for column in (original_figures, *figures)]
        for label in originals
    }
    main = [("", *names), *((label, *cells.pop(label)) for label in facts.MAIN if label in cells)]
    further = [("", *names), *((label, *row) for label, row in cells.items())]
    by_export = [*zip(*main, strict=True)]
    return [_table(by_export), _table(further)] if len(main) > 1 else [_table(further)]


def _share_their_text(offers: list[Offer]) -> bool:
    return len({offer.work.plan.jobs["tokens/evaluation"].key for offer in offers}) == 1


def _measured_on(offers: list[Offer]) -> list[str]:
    reference = facts.reference_name(offers[0].work)
    meaning = (
        f"KL is the mean divergence from the {reference}'s predictions, and lower is better. "
        "A figure after ± is a standard error."
    )
    if reference != facts.ORIGINAL:
        meaning = f"The {reference} is this one before it was quantized. {meaning}"
    notes = {offer.name: facts.measured_on(offer.work, public=True) for offer in offers}
    if not all(notes.values()):
        return ["It hasn't been scored yet."]
    if _share_their_text(offers):
        return [_escaped(f"{meaning} {notes.popitem()[1]}")]
    apart = f"{meaning} These were scored on different windows, so their scores don't compare."
    return [apart, "\n".join(f"- {_escaped(f'{name}: {note}')}" for name, note in notes.items())]


def _unchecked(offers: list[Offer]) -> list[str]:
    scores = (facts.metrics_of(offer.work, "evaluate") for offer in offers if offer.export is GGUF)
    is_checked = all("llama_cpp" in metrics for metrics in scores)
    return [] if is_checked else ["The GGUF file hasn't been checked in llama.cpp."]


def _running(offers: list[Offer], projectors: Sequence[str]) -> list[str]:
    """Return each engine's commands for its largest export, and how to load the other exports."""
    sections = []
    largest = {offer.export: offer for offer in offers if offer.runs_in_engine}
    for export, offer in largest.items():
        commands = export.command.format(path=offer.entry_point)
        if export is GGUF and projectors:
            commands += f" --mmproj {projectors[0]}"
        sections.append(_fenced("sh", commands + "\n"))
    sections += dict.fromkeys(_loading(offer) for offer in offers if not offer.runs_in_engine)
    return sections


def _in_ollama(setup: ollama.Setup) -> list[str]:
    version = f" {ollama.NEWER} or later" if setup.needs_newer else ""
    return [f"With Ollama{version}:", _fenced("sh", "\n".join(setup.commands()) + "\n")]


def _loading(offer: Offer) -> str:
    work, export = offer.work, offer.export
    if export.engine:
        return f"This model answers after latent thoughts, which {export.engine} can't give it."
    stock = facts.metrics_of(work, "export").get("stock_loader", {})
    is_refused = stock.get(export.path, {}).get("refusal")
    if work.plan.spec.model.shape.latents:
        note, code = "This model answers after latent thoughts, so load it with gsqflow.", OURS
    elif is_refused:
        note, code = "Stock transformers doesn't read this export, so load it with gsqflow.", OURS
    elif not export.is_quantized:
        note, code = "These weights are dequantized, and so as large as unquantized ones.", STOCK
    else:
        note, code = "This needs the compressed-tensors package.", STOCK
    if offer.path:
        code += f'"PATH/{offer.path}")  # once it is downloaded\n'
    else:
        code += '"PATH")  # this folder, or its name on the hub\n'
    return f"{note}\n\n{_fenced('python', code)}"


def _recipes(offers: list[Offer]) -> list[str]:
    """Return each variant's recipe, or one for all if they differ only in their size."""
    plans = {offer.variant: offer.work.plan for offer in offers}
    note = "Other settings that shape the weights had gsqflow's defaults."
    if any(plan.config.layers for plan in plans.values()):
        note += " Some layers had settings of their own."
    recipes = {n: recipe_values(plan.config, hub_sources(plan.spec)) for n, plan in plans.items()}
    sizes = [plan.config.target_bytes for plan in plans.values()]
    ladder = {"target_size": [size_name(size) for size in sizes if size]}
    merged = {as_yaml(values | ladder) for values in recipes.values()}
    if len(plans) > 1 and all(sizes) and len(merged) == 1:
        return [note, _fenced("yaml", merged.pop())]
    sections = [note]
    for variant, values in recipes.items():
        if len(plans) > 1:
            names = " and ".join(offer.name for offer in offers if offer.variant == variant)
            sections.append(_escaped(f"For {names}:"))
        sections.append(_fenced("yaml", as_yaml(values)))
    return sections


def _table(rows: Sequence[facts.Row]) -> str:
    heading, *lines = ("| " + " | ".join(map(_escaped, row)) + " |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"


def _escaped(value: str) -> str:
    """Keep text from being read as Markdown or HTML. An underscore within a word is safe."""
    special = r"([\\`*\[\]<>|#&~]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9]))"
    return re.sub(special, r"\\\1", " ".join(value.split()))
