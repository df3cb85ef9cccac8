"""Putting the report and the model cards into the output folder."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from gsqflow import display
from gsqflow.export.declarations import GGUF, exports_of
from gsqflow.report import baseline, facts
from gsqflow.report.card import card_of
from gsqflow.report.charts import charts, training_curves
from gsqflow.report.recipe import as_yaml
from gsqflow.store.checksummed import write_checksummed, write_unless_edited
from gsqflow.store.layout import CARD, REPORT
from gsqflow.store.ownership import check_report
from gsqflow.store.worklist import Worklist


def write_report(work: Worklist) -> Path:
    root = work.layout.root
    if work.is_in_place(work.plan.jobs["export"]):
        for export in exports_of(work.plan.config.export):
            folder = root / export.path if export.is_folder else root
            write_unless_edited(folder / CARD, card_of(work, export.name))
    check_report(work.layout)
    write_checksummed(root / REPORT, _page(work))
    return root / REPORT


def _page(work: Worklist) -> str:
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    stock, is_scored = baseline.other_files(work), bool(facts.metrics_of(work, "evaluate"))
    only_compares = baseline.is_comparison(work.plan.spec.stated) and not is_scored
    unasked = ("export", "evaluate") if only_compares else ()
    return template.render(
        model=work.plan.config.model,
        jobs_left=sum(job.stage not in unasked for job in work.pending),
        only_compares=only_compares,
        reference=facts.reference_name(work),
        quality=facts.quality_rows(work),
        measured_on=facts.measured_on(work),
        texts=facts.text_rows(work),
        text_columns=facts.TEXT_COLUMNS,
        in_engines=facts.in_engines(work),
        gains=facts.gain_rows(work),
        charts=list(charts(work)),
        types=facts.bytes_by_type(work),
        size=display.size,
        base64=b64encode,
        baseline=baseline,
        stock=stock,
        ours=[baseline.our_scores(work, GGUF.path)] if stock and is_scored else [],
        curves=training_curves(work),
        generated=facts.samples(work),
        stages=[row for row in facts.stage_rows(work) if row[0] not in unasked],
        remarks=facts.remarks(work),
        config=as_yaml(work.plan.config.model_dump(mode="json", exclude_defaults=True)),
    )
