"""The stages that train the whole quantized model against the original."""

from gsqflow.config.distill import Distill
from gsqflow.config.recipe import Gumbel
from gsqflow.config.schema import Config
from gsqflow.pipeline.result_files import LOSSES
from gsqflow.pipeline.settings import Calibration, PackedLayers, Settings
from gsqflow.pipeline.stage import KeyedValues, Launch, Stage
from gsqflow.pipeline.workload import CUDA_BYTES, GIB, PROCESS_BYTES, Cost, Workload

STATE_COPIES = 4  # of what is trained: its values, Adam's two moments, and the best so far
LOGITS_PER_CODE = 4


class TeacherSettings(Settings):
    all_layers: bool


def _teacher_cost(load: Workload) -> Cost:
    shape, tokens = load.shape, load.distillation_tokens
    arrays = shape.layers if load.settings["all_layers"] else 1
    return Cost(
        memory=2 * load.block_bytes + load.table_bytes + load.hidden_bytes + GIB,
        operations=4 * load.sizes.model_weights * tokens,
        traffic=4 * load.sizes.base_model_bytes,
        result_bytes=arrays * tokens * shape.width * shape.bytes_per_weight,
    )


TEACHER = Stage(
    name="teacher",
    version=1,
    settings=TeacherSettings,
    inputs=("tokens",),
    folders="teacher",
    cost=_teacher_cost,
)


class DistillSettings(PackedLayers):
    distill: Distill  # its keyed values, with the rate and the warm-up filled in
    gumbel: Gumbel  # kappa and tau, if codes are trained
    calibration: Calibration


def _distill_cost(load: Workload) -> Cost:
    config, sizes, distill = load.config, load.sizes, load.config.distill
    trained = sizes.quantized_weights // (config.quant.group_within(0) or load.shape.width)
    if distill.train == "codes":
        signs, logits = 8 * sizes.packed_model_bytes, LOGITS_PER_CODE * sizes.quantized_weights
        trained += signs if config.quant.is_factored else logits
    checkpoint = 4 * STATE_COPIES * trained
    checks = 2 + distill.steps // distill.validation_steps
    windows = 8 * distill.steps * distill.batch + 4 * checks * config.data.held_out
    one_layer = 4 * load.block_bytes + load.table_bytes + load.hidden_bytes + GIB
    each = PROCESS_BYTES + CUDA_BYTES + 2 * load.block_bytes + load.table_bytes
    return Cost(
        memory=_untrained_bytes(load) + checkpoint + 4 * trained + one_layer,  # in all processes
        host_memory=config.distill_processes * each + 2 * checkpoint,
        operations=2 * sizes.model_weights * windows * config.data.length,
        traffic=4 * sizes.base_model_bytes,
        result_bytes=sizes.packed_model_bytes,
        checkpoint_bytes=checkpoint,
    )


def _untrained_bytes(load: Workload) -> int:
    """Return those of the frozen weights of both models, and of the activations."""
    sizes, distill, weights = load.sizes, load.config.distill, load.sizes.quantized_weights
    blocks = sizes.model_weights - sizes.table_weights
    live = distill.teacher == "live" and distill.losses.needs_teacher
    frozen = sizes.packed_model_bytes + 4 * (blocks - weights) + 4 * blocks * live
    # A layer's input is kept, or else all that is computed within it.
    kept = 4 * load.shape.width * (3 if distill.activation_checkpointing else 32)
    tokens = max(4096, load.config.data.length * (distill.micro_batch or 1))
    dense = 0 if distill.activation_checkpointing else 8 * weights
    return frozen + kept * load.shape.layers * tokens + dense


def _distill_launch(_: KeyedValues, config: Config) -> Launch:
    by_ray = config.distill.launcher == "ray"
    return Launch(config.distill_processes, by_ray, config.distill.ray_address)


DISTILL = Stage(
    name="distill",
    version=1,
    settings=DistillSettings,
    inputs=("packs", "tokens", "teacher"),
    folders="distill",
    cost=_distill_cost,
    files=(LOSSES,),
    launch=_distill_launch,
    trains=True,
)
