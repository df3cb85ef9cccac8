"""What the projects in the archives format-N.tar.gz are, and how to read them unaided."""

import json
import tarfile
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

from support.matrix import HERE, Named

STEPS, SAVED = 6, 3  # of a training job that states them, and the steps in each checkpoint
LOSSES = "uninterrupted-losses.json"  # of each killed job, in a run that nothing killed
LAST_LAYER = "layers/001/gumbel"


class Stored(NamedTuple):
    format: int
    name: str
    killed: str | None = None  # the job that has a checkpoint; None if all jobs have finished
    steps: int = STEPS  # of that job
    starts_again: bool = False  # whether that job's algorithm has been deleted
    variants: tuple[str, ...] = ()

    def __str__(self):
        return f"{self.format}-{self.name}"

    def unpack(self, folder):
        """Extract the inputs and this project's output, and return the project."""

        def is_wanted(member):
            parts = Path(member.name).parts
            return parts[0] != "outputs" or parts[1:2] == (self.name,)

        with tarfile.open(HERE / f"format-{self.format}.tar.gz") as archive:
            archive.extractall(folder, filter(is_wanted, archive), filter="data")
        project = Named(folder, self.name)
        if self.format < 3:
            project.output = folder / "output"
        return project


PROJECTS = [
    Stored(1, "config"),  # kept its second layer's inputs
    Stored(2, "config"),  # at 2 bits, with the first defaults
    Stored(3, "finished"),
    Stored(3, "gumbel", LAST_LAYER),
    Stored(3, "gumbel-paper", "layers/000/gumbel"),
    Stored(3, "expert_gumbel", "layers/000/expert_gumbel-001"),
    Stored(3, "factor_train", "layers/001/factor_train"),
    Stored(3, "distill-scales", "distill"),
    Stored(3, "distill-codes", "distill", starts_again=True),  # through Gumbel logits
    # f9d296d had five editions of defaults. These outputs know theirs, and their configs don't.
    Stored(4, "edition-2"),  # Q2_K with tied minimums, and scales that were searched first
    Stored(4, "edition-2-half", LAST_LAYER, starts_again=True),
    Stored(4, "edition-2-refined-half", LAST_LAYER, starts_again=True),  # under the file's scales
    Stored(4, "edition-3"),  # 3 bits, with GPTQ's first defaults
    Stored(4, "edition-3-half", LAST_LAYER, steps=40),
    Stored(4, "edition-4"),  # 3 bits, on conversations that were cut anywhere
    Stored(4, "edition-4-half", LAST_LAYER, steps=10),
    Stored(4, "edition-4-distilled-codes-half", "distill", starts_again=True),  # through logits
    # All the others are of edition 5.
    Stored(4, "default"),
    Stored(4, "default-half", LAST_LAYER, steps=10),
    Stored(4, "q2_k-half", LAST_LAYER),
    Stored(4, "target-size"),
    Stored(4, "target-size-half", LAST_LAYER),
    Stored(4, "target-bits"),  # chosen by `probe` jobs
    Stored(4, "target-bits-half", LAST_LAYER),
    Stored(4, "refined"),
    Stored(4, "refined-half", LAST_LAYER),
    Stored(4, "distilled"),
    Stored(4, "distilled-half", "distill"),
    Stored(4, "distilled-codes-half", "distill"),
    Stored(4, "trained"),
    Stored(4, "training-half", "train/stage-0"),
    Stored(4, "trained-half", LAST_LAYER),
    Stored(4, "single-type"),  # Q4_0, with the embedding and the head in 16 bits
    Stored(4, "type-in-last-layer"),  # which gave the first layer the defaults of GGUF's types
    Stored(4, "effort"),
    Stored(4, "sweep", variants=("three", "four")),
]
FINISHED = [stored for stored in PROJECTS if not stored.killed]
HALF_FINISHED = [stored for stored in PROJECTS if stored.killed]
# It finished at 3 bits. Its config then gave the last layer 4, and that run was killed between
# writing the manifest and setting results aside. So these are of the config before the manifest's.
CHANGED = Stored(4, "changed")


def training_losses(output, job):
    return load_file(output / job / "losses.safetensors")["training_loss"].tolist()


def records(output):
    """Return each result's record by its job's name, straight from the files."""
    elsewhere = {*output.glob("logs/**/*"), *output.glob("superseded/**/*")}
    paths = set(output.rglob("result.json")) - elsewhere
    return {record["name"]: record for record in (json.loads(path.read_text()) for path in paths)}


def packed_layers(output):
    """Return the bytes of each packed file, by its path."""
    return {path: path.read_bytes() for path in output.glob("layers/*/pack/*.safetensors")}
