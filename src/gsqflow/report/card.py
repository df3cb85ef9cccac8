"""The model card, which describes one export in the output folder, or all those of a release."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import yaml

from gsqflow.config.schema import split_of
from gsqflow.config.values import as_list
from gsqflow.config.yaml_files import front_matter
from gsqflow.export.declarations import EXPORTS, GGUF, MLX
from gsqflow.gguf.origin import HUB, Origin
from gsqflow.models.sources.model_files import MODEL_CARD, matching
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.graph.rewrite import IS_PROVED, REWRITE
from gsqflow.planning.resolve.origin import origin_of
from gsqflow.planning.resolve.padding import described
from gsqflow.planning.resolve.spec import Spec
from gsqflow.report import baseline, facts, ollama, running
from gsqflow.report.markdown import escaped, fenced, table
from gsqflow.report.recipe import as_yaml, public_text_name, runnable_recipe
from gsqflow.report.release_files import ANY_REPO, Offer
from gsqflow.store.layout import CARD
from gsqflow.store.worklist import Worklist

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
            table([baseline.COLUMNS, *baseline.rows(ours, stock)]),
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
    spec, name = offers[0].work.plan.spec, escaped(offers[0].work.plan.spec.model_name)
    linked = f"[{escaped(model)}]({HUB}{model})" if (model := _origin(spec).model) else name
    ggufs = [offer for offer in offers if offer.export is GGUF]
    by_export = [[offer for offer in offers if offer.export is each] for each in EXPORTS.values()]
    released = [offer for offer in ggufs if offer.is_released]
    from_hub = any(offer.is_released and offer.export.engine for offer in offers)
    repo = spec.config.card.repo
    commit = f" at commit {spec.model.revision}" if spec.model.revision else ""
    trained = TRAINED[spec.config.train.init] if spec.config.train else ""
    adapted = "with its LoRA adapter merged, " if spec.config.adapter == "merge" else ""
    metadata = _hub_metadata(offers, projectors)
    metadata["tags"] += ["ollama"] if in_ollama else []
    made = ", or ".join(dict.fromkeys(_made(offer.work) for offer in offers))
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {name}, {'trained and ' if trained else ''}quantized",
        " ".join([f"This is {linked}{commit}, {adapted}{trained}{made}.", *_calibrated_on(offers)]),
        *_padding(offers),
        *_adapters(offers),
        _terms(spec),
        *(running.which_file(released, _share_their_text(released)) if released else ()),
        "## Sizes and scores",
        *_figures(offers),
        *_measured_on(offers),
        *_further_texts(offers),
        *(running.checks(alike) for alike in by_export if alike and alike[0].export.engine),
        *comparison,
        "## Running",
        *_running(offers, ggufs, projectors),
        *(_in_ollama(in_ollama) if in_ollama else ()),
        *([f"{ANY_REPO} stands for this repository's name."] if from_hub and not repo else ()),
        *(running.prompt_format(released[-1]) if released else ()),
        "## Recipe",
        *_recipes(offers),
    ]
    return "\n\n".join(sections) + "\n"


def _hub_metadata(offers: list[Offer], projectors: Sequence[str]) -> dict[str, Any]:
    spec = offers[0].work.plan.spec
    origin = _origin(spec)
    header = dict(origin.licence)
    header["pipeline_tag"] = "image-text-to-text" if projectors else "text-generation"
    library, *others = {offer.export.hub_library for offer in offers}
    if library and not others:
        header["library_name"] = library
    if languages := front_matter(spec.model.folder / MODEL_CARD).get("language"):
        header["language"] = languages
    tags = (tag for offer in offers if offer.runs_in_engine for tag in offer.export.hub_tags)
    header["tags"] = ["gsqflow", "quantized", *dict.fromkeys(tags)]
    if origin.model:
        relation = "finetune" if spec.config.train else "quantized"
        header |= {"base_model": origin.model, "base_model_relation": relation}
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


def _padding(offers: list[Offer]) -> list[str]:
    """Say which files have other widths than the base model."""
    names = defaultdict(list)
    for offer in offers:
        rewriting, proof = (
            offer.work.plan.spec.rewriting,
            facts.metrics_of(offer.work, REWRITE.folders),
        )
        if rewriting and proof.get(IS_PROVED):
            names[described(rewriting.widths)].append(escaped(offer.name))
    return [
        f"For {' and '.join(files)}, the model was first rewritten into an equivalent one, which "
        f"pads {widths} so that smaller types fit its rows. Stock llama.cpp runs it, and all "
        "scores are against the unchanged model."
        for widths, files in names.items()
    ]


def _adapters(offers: list[Offer]) -> list[str]:
    """An engine applies an adapter to scaled columns without complaint, and answers wrongly."""
    plans = [offer.work.plan for offer in offers]
    recipes = (plan.config.recipe(layer) for plan in plans for layer in plan.layers)
    if _padding(offers) or any(recipe.scales_columns for recipe in recipes):
        return ["LoRA adapters for the base model don't fit these weights, which are rescaled."]
    if any(plan.config.init_gguf for plan in plans):  # which keeps any scales of its file
        return ["LoRA adapters for the base model fit only if they fit the file that was refined."]
    return []


def _origin(spec: Spec) -> Origin:
    return origin_of(spec.config, spec.model.folder, spec.model.revision)


def _terms(spec: Spec) -> str:
    origin = _origin(spec)
    if stated := origin.licence.get("license_name") or origin.licence.get("license"):
        return f"It is under the base model's licence, {escaped(' or '.join(as_list(stated)))}."
    if files := matching(spec.model.folder, ["LICENSE*"]):
        return f"It is under the base model's licence: see its {escaped(files[0].name)}."
    if origin.model:
        return f"It is under the terms that [the base model's page]({HUB}{origin.model}) gives."
    return "The base model's files state no licence, so ask its makers before you pass this on."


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
    return [table(by_export), table(further)] if len(main) > 1 else [table(further)]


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
        return [escaped(f"{meaning} {notes.popitem()[1]}")]
    apart = f"{meaning} These were scored on different windows, so their scores don't compare."
    return [apart, "\n".join(f"- {escaped(f'{name}: {note}')}" for name, note in notes.items())]


def _further_texts(offers: list[Offer]) -> list[str]:
    """Return a table of the KL on each of `eval.texts`."""
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for offer in offers:
        plan, scored = offer.work.plan, facts.metrics_of(offer.work, "evaluate").get("texts", {})
        for name, text in plan.config.eval.named.items():
            if name in scored and offer.export is facts.scored_export(offer.work):
                seen = " (seen in training)" * bool(scored[name].get("seen_in_training"))
                label = public_text_name(text, plan.spec) + seen
                row = cells.setdefault((plan.jobs[f"tokens/{split_of(name)}"].key, label), {})
                row[offer.name] = facts.describe(scored[name], "kl")
    names = [offer.name for offer in offers]
    rows = [(label, *(row.get(name, "") for name in names)) for (_, label), row in cells.items()]
    return [table([("KL on other text", *names), *rows])] if rows else []


def _calibrated_on(offers: list[Offer]) -> list[str]:
    plans = [offer.work.plan for offer in offers]
    names = dict.fromkeys(public_text_name(plan.config.data, plan.spec) for plan in plans)
    text = " or ".join(names).replace("original model", facts.reference_name(offers[0].work))
    return [escaped(f"It was calibrated on {text}.")] if any(plan.layers for plan in plans) else []


def _running(offers: list[Offer], ggufs: list[Offer], projectors: Sequence[str]) -> list[str]:
    """Return each engine's commands for its largest export, and how to load the other exports."""
    sections = []
    largest = {offer.export: offer for offer in offers if offer.runs_in_engine}
    for export, offer in largest.items():
        context = running.context_flag(offer) if export is GGUF else ""
        commands = export.command.format(path=offer.entry_point) + context
        if export is MLX:
            commands = "\n".join(running.mlx_commands(offer))
        if export is GGUF and projectors:
            commands += f" --mmproj {projectors[0]}"
        if export is GGUF and offer.is_released:
            from_hub = f"llama-server {running.hub_flags(offer, ggufs)}{context}"
            commands = f"{from_hub}\n# Or, with the file on your disk:\n{commands}"
        sections.append(fenced("sh", commands + "\n"))
    sections += dict.fromkeys(_loading(offer) for offer in offers if not offer.runs_in_engine)
    return sections


def _in_ollama(setup: ollama.Setup) -> list[str]:
    version = f" {ollama.NEWER} or later" if setup.needs_newer else ""
    return [f"With Ollama{version}:", fenced("sh", "\n".join(setup.commands()) + "\n")]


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
    elif offer.is_released and work.plan.config.card.repo:
        code += f'"{offer.repo}")\n'
    else:
        code += '"PATH")  # this folder, or its name on the hub\n'
    return f"{note}\n\n{fenced('python', code)}"


def _recipes(offers: list[Offer]) -> list[str]:
    """Return each variant's recipe, or one for all if they differ only in their size."""
    plans = {offer.variant: offer.work.plan for offer in offers}
    made = {name: runnable_recipe(plan.spec) for name, plan in plans.items()}
    recipes = {name: values for name, (values, _) in made.items()}
    notes = [*dict.fromkeys(note for _, own in made.values() for note in own)]
    opening = f"This config is for gsqflow {version('gsqflow')}, to run with `gsqflow run FILE`."
    sections = [f"{opening} {escaped(' '.join(notes))}".strip()]
    sizes = [values.get("target_size") for values in recipes.values()]
    merged = {as_yaml(values | {"target_size": sizes}) for values in recipes.values()}
    if len(plans) > 1 and all(sizes) and len(merged) == 1:
        return [*sections, fenced("yaml", merged.pop())]
    for variant, values in recipes.items():
        if len(plans) > 1:
            names = " and ".join(offer.name for offer in offers if offer.variant == variant)
            sections.append(escaped(f"For {names}:"))
        sections.append(fenced("yaml", as_yaml(values)))
    return sections
