"""What there is to declare of a stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gsqflow.config.schema import Config
from gsqflow.config.whole_model import WholeModelTraining
from gsqflow.planning.graph.result_files import PACKED, WEIGHTS
from gsqflow.planning.graph.settings import Settings

# What a job makes: a result that lasts, or activations that go once their readers have finished.
RESULT, LAYER_INPUTS, ROUTED_TOKENS = "result", "layer inputs", "routed tokens"
LAYER_FOLDERS = "layers/*/*"


@dataclass(frozen=True)
class Launch:
    """How a job's work is started."""

    processes: int = 1  # each with a GPU, if the job uses any
    by_ray: bool = False
    ray_address: str | None = None  # of a cluster that does the work, while the job only waits
    micro_batch: int | None = None  # of a job that trains the whole model
    activation_checkpointing: bool = True  # likewise

    @property
    def is_distributed(self) -> bool:
        return self.processes > 1 or self.by_ray


def always(_: Any) -> bool:
    return True


def never(_: Any) -> bool:
    return False


def whole_model_launch(training: WholeModelTraining | None, config: Config) -> Launch:
    assert training
    return Launch(
        processes=training.gpus or config.gpus,
        by_ray=training.launcher == "ray",
        ray_address=training.ray_address,
        micro_batch=training.micro_batch,
        activation_checkpointing=training.activation_checkpointing,
    )


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str  # also that of its script in stages/, and of its rule
    version: int = 1  # raise it only if stored results are wrong: all of them are then redone
    mended: str = ""  # what was wrong in the version before, for the run to say
    settings: type[Settings]
    inputs: tuple[str, ...] = ()  # the roles of the results that its jobs may read
    job_names: str = ""  # a glob for them, unless it has one job that is named as the stage
    output: str = RESULT
    files: tuple[str, ...] = ()  # the main ones of a result
    published: tuple[str, ...] = ()  # entries that also appear at the top of the output folder
    holds_a_model: bool = False  # whether its results are deleted only if the user says so
    uses_gpu: Callable[[Any], bool] = always  # given a job's settings
    launch: Callable[[Any, Config], Launch] = lambda _settings, _config: Launch()
    trains: bool = False  # whether it has `steps`, checkpoints and held-out losses
    resumes: bool = False  # whether it has checkpoints, though it doesn't train
    saves_each_step: bool = False  # for a small state, whose next step may never end
    initialized_by: str | None = None  # the role of the weights that it trains
    on_experts: bool = False  # whether it works on a layer's routed experts
    consumer: str | None = None  # the stage after which its results are needless, but for losses
    runs_apart: bool = False  # whether each of its jobs has an allocation of its own on a cluster
    reads_text: bool = False  # whether it opens the user's text or task files

    @property
    def folders(self) -> str:
        """A glob for the folders of its results, which are named as its jobs."""
        return self.job_names or self.name

    @property
    def makes_activations(self) -> bool:
        return self.output != RESULT

    @property
    def has_checkpoints(self) -> bool:
        return self.trains or self.resumes

    @property
    def per_layer(self) -> bool:
        return self.folders == LAYER_FOLDERS

    @property
    def trains_a_layer(self) -> bool:
        return self.trains and self.per_layer

    @property
    def holds_layer_tensors(self) -> bool:
        """Whether its results are among a layer's own, which `--layer` alone selects."""
        return self.per_layer and bool(self.files)

    @property
    def holds_layer_weights(self) -> bool:
        return self.per_layer and (WEIGHTS in self.files or PACKED in self.files)
