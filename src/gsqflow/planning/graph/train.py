"""The stages that train the model before it is quantized."""

from gsqflow.config.schema import Config
from gsqflow.config.train import Graphs, Optimizing
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.prepare import TextPart
from gsqflow.planning.graph.result_files import LOSSES, TRAINED_MODEL
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import KeyedValues, Launch, Stage, never, whole_model_launch
from gsqflow.portions import usual_micro_batch

STATE_COPIES = 4  # in float32: the weights, AdamW's two moments, and the best so far


class TrainDataSettings(Settings):
    model: str
    template: str | None
    seed: int
    length: int
    sequences: int
    held_out: int
    test: int | None  # of examples; text has none
    parts: list[TextPart]
    graphs: Graphs | None


def _data_cost(load: Workload) -> Cost:
    values = load.settings
    tokens = (values["sequences"] + values["held_out"]) * values["length"]
    held = 16 * tokens if values["test"] else 0  # examples are held as text
    return Cost(memory=held, waiting_seconds=tokens / 1e6, result_bytes=8 * tokens)


TRAIN_DATA = Stage(
    name="train_data",
    version=1,
    settings=TrainDataSettings,
    inputs=(),
    folders="train/data",
    cost=_data_cost,
    uses_gpu=never,
    reads_text=True,
)


class TrainSettings(Settings):
    optimizing: Optimizing
    phase: str  # the curriculum's stage
    init: str
    seed: int
    length: int
    dropped_steps: int | None
    latents: int
    adds_tokens: bool
    by_accuracy: bool  # or else the held-out loss decides which step is kept


def _train_cost(load: Workload) -> Cost:
    own, values, shape = load.config.train, load.settings, load.shape
    assert own
    weights, processes = load.sizes.model_weights, own.gpus or load.config.gpus
    rows = own.micro_batch or usual_micro_batch(load.device, values["length"])
    tokens = min(rows, values["batch"]) * values["length"]
    layer = tokens * (14 * load.widest + 36 * shape.width)
    recomputes = own.activation_checkpointing and not values["latents"]
    kept = shape.layers * (4 * tokens * shape.width if recomputes else layer + 2 * load.held)
    # FSDP gathers the tables and one block, with their gradients.
    gathered = 8 * (load.sizes.table_weights + load.held) * (processes > 1)
    checkpoint = 4 * STATE_COPIES * weights
    step = kept + layer + 14 * tokens * shape.vocabulary + gathered
    passes = (3 + recomputes) * values["steps"] * values["batch"] * values["length"]
    return Cost(
        memory=(checkpoint + 4 * weights) // processes + step,
        host_memory=6 * weights,  # each process loads the whole model
        saving_memory=checkpoint * load.on_gpu,
        operations=load.model_operations * passes,
        traffic=load.sizes.base_model_bytes,
        result_bytes=shape.bytes_per_weight * weights,
        checkpoint_bytes=checkpoint,
    )


def _train_launch(_: KeyedValues, config: Config) -> Launch:
    assert config.train
    return whole_model_launch(config.train, config)


TRAIN = Stage(
    name="train",
    version=1,
    settings=TrainSettings,
    inputs=("data", "earlier"),
    folders="train/stage-*",
    cost=_train_cost,
    files=(LOSSES,),
    launch=_train_launch,
    trains=True,
    to_save_memory=(
        "Training takes 20 bytes a weight. Raise `train.gpus`, or lower `train.micro_batch` or "
        "`train.data.length`."
    ),
)


class TrainedSettings(Settings):
    extras: str  # the digest of the source's files that are copied, such as its licence


def _trained_cost(_: Workload) -> Cost:
    return Cost()  # its files are links


TRAINED = Stage(
    name="trained",
    version=1,
    settings=TrainedSettings,
    inputs=("train",),
    folders="train/result",
    cost=_trained_cost,
    published=(TRAINED_MODEL,),
    uses_gpu=never,
)
