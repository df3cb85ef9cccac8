"""The one card of a release."""

from gsqflow import display
from gsqflow.config.schema import size_name
from gsqflow.evaluation.tasks import ORIGINAL
from gsqflow.report import baseline, card, facts
from gsqflow.report.modelfile import MODELFILE
from gsqflow.report.recipe import as_yaml, local_sources, recipe_values
from gsqflow.report.release_files import Offer, model_stem
from gsqflow.store.layout import CARD
from gsqflow.store.metrics import describe_score, task_rows

CHART = "kl-against-size.png"
GGUF_TAGS = ["gguf", "llama.cpp", "ollama"]
COLUMNS = ("", "Size", "Bits per quantized weight", "Perplexity", "KL", "Top-1 agreement")


def card_files(offers: list[Offer], ggufs: list[str], projectors: list[str]) -> dict[str, bytes]:
    """Return the card and its chart. `ggufs` and `projectors` are names that an engine is given."""
    comparison, chart = _against_stock([offer for offer in offers if offer.export == "gguf"])
    header = card.hub_metadata(offers[0].work, GGUF_TAGS if ggufs else [])
    header |= {"pipeline_tag": "image-text-to-text"} if projectors else {}
    sections = [
        *card.opening([offer.work for offer in offers], header),
        "## Sizes and scores",
        card.table([COLUMNS, *_original_row(offers), *map(_row, offers)]),
        *_measured_on(offers),
        *comparison,
        *_tasks(offers),
        *(_running(offers[0], ggufs[-1], projectors) if ggufs else []),
        *_loading([offer for offer in offers if offer.export == "hf" or not ggufs]),
        "## Recipe",
        card.recipe_note([offer.work for offer in offers]),
        *_recipes(offers),
    ]
    return {CARD: ("\n\n".join(sections) + "\n").encode(errors="replace")} | chart


def _name(offer: Offer) -> str:
    return offer.path or "safetensors"


def _original_row(offers: list[Offer]) -> list[facts.Row]:
    """The original has one perplexity only if all were scored on the same text."""
    work = offers[0].work
    scores = facts.export_scores(work, offers[0].export)
    perplexity = f"{scores['base_perplexity']:.2f}" if _share_their_text(offers) else ""
    return [("The original", display.size(scores["base_model_bytes"]), "", perplexity, "", "")]


def _share_their_text(offers: list[Offer]) -> bool:
    return len({offer.work.plan.jobs["tokens/evaluation"].key for offer in offers}) == 1


def _row(offer: Offer) -> facts.Row:
    scores = facts.export_scores(offer.work, offer.export)
    return (
        _name(offer),
        display.size(offer.size),
        f"{facts.export_sizes(offer.work, offer.export)['bits_per_weight']:.2f}",
        f"{scores['perplexity']:.2f}",
        f"{scores['kl']:.4f}",
        f"{scores['top1_agreement']:.1%}",
    )


def _measured_on(offers: list[Offer]) -> list[str]:
    meaning = "KL is the mean divergence from the original's predictions, and lower is better."
    notes = {_name(offer): facts.measured_on(offer.work, public=True) for offer in offers}
    if _share_their_text(offers):
        return [card.escaped(f"{meaning} {notes.popitem()[1]}")]
    apart = f"{meaning} These were scored on different windows, so their scores don't compare."
    return [apart, "\n".join(f"- {card.escaped(f'{n}: {note}')}" for n, note in notes.items())]


def _against_stock(offers: list[Offer]) -> tuple[list[str], dict[str, bytes]]:
    """Return the sections, and the chart that they show."""
    stock = baseline.stock_scores(offer.work for offer in offers)
    if not stock or not _share_their_text(offers):
        return [], {}
    ours = [baseline.our_scores(offer.work, offer.path) for offer in offers]
    sections = [
        "## Against llama-quantize",
        f"![{baseline.TITLE}]({CHART})",
        card.table([baseline.COLUMNS, *baseline.rows(ours, stock)]),
        baseline.METHOD,
    ]
    return sections, {CHART: baseline.chart(ours, stock, "png")}


def _tasks(offers: list[Offer]) -> list[str]:
    """A run's tasks are of its hf export, if it has one."""
    rows = [
        (
            _name(offer),
            facts.task_label(row),
            describe_score(row, ORIGINAL),
            describe_score(row, "quantized"),
        )
        for offer in offers
        if offer.export == facts.scored_export(offer.work)
        for row in task_rows(offer.work.finished)
    ]
    return ["## Tasks", card.table([("", "Task", "Original", "Quantized"), *rows])] if rows else []


def _running(offer: Offer, gguf: str, projectors: list[str]) -> list[str]:
    vision, name = (
        f" --mmproj {projectors[0]}" if projectors else "",
        model_stem(offer.work).lower(),
    )
    commands = [
        f"llama-server --model {gguf}{vision}",
        f"ollama create {name} -f {MODELFILE} && ollama run {name}",
    ]
    return ["## Running", card.fenced("sh", "\n".join(commands) + "\n")]


def _loading(offers: list[Offer]) -> list[str]:
    if not offers:
        return []
    ways = dict.fromkeys(card.loading(offer.work, offer.export, offer.path) for offer in offers)
    return ["## Loading", *ways]


def _recipes(offers: list[Offer]) -> list[str]:
    """Those of a ladder differ only in their size, and are given as one."""
    works = {offer.variant: offer.work for offer in offers}
    recipes = {
        n: recipe_values(w.plan.config, local_sources(w.plan.spec)) for n, w in works.items()
    }
    sizes = [work.plan.config.target_bytes for work in works.values()]
    ladder = {"target_size": [size_name(size) for size in sizes if size]}
    merged = {as_yaml(values | ladder) for values in recipes.values()}
    if len(works) > 1 and all(sizes) and len(merged) == 1:
        return [card.fenced("yaml", merged.pop())]
    sections = []
    for variant, values in recipes.items():
        names = " and ".join(_name(offer) for offer in offers if offer.variant == variant)
        sections += [card.escaped(f"For {names}:")] if len(works) > 1 else []
        sections.append(card.fenced("yaml", as_yaml(values)))
    return sections
