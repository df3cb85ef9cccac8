"""Score the exported files against the original model."""

from gsqflow.files import write_json
from gsqflow.models.scoring import score
from gsqflow.runner.context import Context, Figures
from gsqflow.store.layout import export_folders
from gsqflow.tensor_files import TOKENS

METRICS_FORMAT = 1


def run(job: Context) -> Figures:
    windows = job.load("tokens", TOKENS)["tokens"].long()
    folder = next(iter(export_folders(job.config.export).values()))
    scores = score(job.model(job.input("export") / folder), job.model(), windows, job.report)
    text = {"text": job.settings["text"], "windows": len(windows), "length": windows.shape[1]}
    metrics = scores | text | job.record("export").figures
    write_json(job.folder / "metrics.json", {"format": METRICS_FORMAT} | metrics)
    return metrics
