"""Run `snakemake --lint`, and fail on any finding that is not accepted here with its reason."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from snakemake.api import SnakemakeApi
from snakemake.settings.types import ConfigSettings, OutputSettings, ResourceSettings

ACCEPTED = {
    "Specify a conda environment or container for each rule.": (
        "Jobs are forked from one process of the Python that runs Snakemake, and follow the plan "
        "that it made, so a rule can't have an environment of its own. environment.yml and "
        "requirements.txt pin the one that they share."
    ),
}
SNAKEFILE = Path(__file__).absolute().parents[1] / "Snakefile"
# The Snakefile plans a run as it is read, and a config.json lets it do so without the hub.
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "vocab_size": 256,
}


def findings() -> list[tuple[str, str]]:
    """Return the place and the title of each finding."""
    # The command line ignores `--lint json`, so this calls the same linter through the API.
    with TemporaryDirectory() as folder, SnakemakeApi(OutputSettings(dryrun=True)) as snakemake:
        (Path(folder) / "config.json").write_text(json.dumps(MODEL))
        config = ConfigSettings(config={"model": folder, "output": "out"})
        workflow = snakemake.workflow(
            ResourceSettings(), config, snakefile=SNAKEFILE, workdir=Path(folder)
        )
        with redirect_stdout(io.StringIO()) as printed:
            workflow.lint(json=True)
    report = json.loads(printed.getvalue())
    return [
        (item["for"].get("rule") or item["for"]["snakefile"], lint["title"])
        for item in report["snakefiles"] + report["rules"]
        for lint in item["lints"]
    ]


def main() -> None:
    found = findings()
    problems = [f"{place}: {title}" for place, title in found if title not in ACCEPTED]
    unused = ACCEPTED.keys() - {title for _, title in found}
    problems += [f"Accepted, but no longer found: {title}" for title in unused]
    if problems:
        sys.exit("\n".join(problems))
    print(f"snakemake --lint: {len(found)} findings, all accepted in {Path(__file__).name}")


if __name__ == "__main__":
    main()
