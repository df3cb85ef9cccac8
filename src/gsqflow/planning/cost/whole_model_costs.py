"""What it costs to train the whole model, in `distill` and in `train`."""

import math

from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.portions import PROFILES, usual_micro_batch

STATE_COPIES = 4  # of what is trained, in float32: its values, Adam's two moments, and the best
CODEBOOK_BYTES = 1.07  # for each weight, with its share of the sub-blocks' scales
PINNED_SPEED = 2e10  # bytes a second, from the host to a GPU


def teacher_cost(load: Workload) -> Cost:
    shape, tokens = load.shape, load.distillation_tokens
    arrays = shape.layers if load.settings.all_layers else 1
    return Cost(
        memory=load.whole_model_bytes(tokens),
        host_memory=2 * load.sizes.table_weights,
        operations=load.model_operations * tokens,
        traffic=load.model_traffic(tokens),
        result_bytes=arrays * tokens * shape.width * shape.bytes_per_weight,
    )


def distill_cost(load: Workload) -> Cost:
    config, sizes, distill = load.config, load.sizes, load.config.distill
    trained = sizes.quantized_weights // _weights_per_scale(load)
    if distill.train == "codes":
        signs, latents = 8 * sizes.packed_model_bytes, sizes.quantized_weights
        trained += signs if config.quant.is_factored else latents
    checkpoint = 4 * STATE_COPIES * trained
    held_out = config.data.held_out + config.distill_held_out
    checks = (2 + distill.steps // distill.validation_steps) * held_out
    live = distill.teacher == "live" and distill.losses.needs_teacher
    # In forward passes: a step runs the student twice, and its gradients cost two more.
    windows = (4 + live) * distill.steps * distill.batch + (1 + live) * checks
    processes, frozen = distill.gpus or config.gpus, _frozen_bytes(load, live)
    own_ends = bool(load.job.inputs("tables") or config.init_gguf)  # beside the teacher's
    ends = (2 if load.on_gpu else 4) * sizes.table_weights * (1 + own_ends)
    needed = ends + _step_bytes(load) + (checkpoint + 4 * trained) // processes
    # On one GPU, the frozen weights for which there is no room stay on the host.
    offloads = load.on_gpu and processes == 1
    needed += 0 if offloads else frozen // processes
    spare = min(frozen, load.room(needed + load.portions.training_pass // 2)) * offloads
    passes = 2 * distill.steps * math.ceil(distill.batch / _micro_batch(load)) + checks
    return Cost(
        memory=max(
            needed, load.table_bytes + ends // 2 * own_ends + 3 * checkpoint // (4 * processes)
        ),
        spare_memory=spare,
        # Pinned memory comes in powers of two.
        host_memory=2 * sizes.table_weights + 3 * frozen // 2 * offloads,
        saving_memory=checkpoint // processes * load.on_gpu,
        operations=load.model_operations * windows * config.data.length,
        traffic=sizes.base_model_bytes * (1 + live) + _packed_bytes(load) + _teacher_traffic(load),
        waiting_seconds=passes * (frozen - spare) * offloads / PINNED_SPEED,
        result_bytes=_packed_bytes(load),
        checkpoint_bytes=checkpoint,
    )


def _weights_per_scale(load: Workload) -> int:
    if load.config.chooses_types or load.config.init_gguf:
        # Blocks of 256 have one or two scales. Rows that those don't fit take blocks of 32.
        return 32 if load.shape.width % 256 else 128
    return load.config.quant.group_within(0) or load.shape.width


def _frozen_bytes(load: Workload, with_teacher: bool) -> int:
    sizes, each = load.sizes, 2 if load.on_gpu else 4
    blocks = sizes.model_weights - sizes.table_weights
    return _packed_bytes(load) + each * (blocks - sizes.quantized_weights + blocks * with_teacher)


def _packed_bytes(load: Workload) -> int:
    """A packed layer has a whole byte for each code of a codebook, and a size may choose those."""
    most = int(CODEBOOK_BYTES * load.sizes.quantized_weights) * load.config.uses_gguf_types
    return max(load.sizes.packed_model_bytes, most)


def _micro_batch(load: Workload) -> int:
    usual = usual_micro_batch(load.device, load.config.data.length)
    return min(load.config.distill.batch, load.config.distill.micro_batch or usual)


def _step_bytes(load: Workload) -> int:
    """Return those of the activations, of the layer that is being run, and of some logits."""
    tokens, shape = _micro_batch(load) * load.config.data.length, load.shape
    whole = 12 * load.held + tokens * (14 * load.widest + 36 * shape.width)
    logits = 20 * min(tokens * shape.vocabulary, PROFILES[load.device].distilled_logits)
    if not load.config.distill.activation_checkpointing:
        return shape.layers * whole + logits
    return 4 * tokens * shape.width * shape.layers + max(whole, logits)


def _teacher_traffic(load: Workload) -> int:
    if "teacher" not in load.job.reads:
        return 0
    distill, shape = load.config.distill, load.shape
    window = load.config.data.length * shape.width * shape.bytes_per_weight
    arrays = shape.layers if distill.losses.hidden else 1
    return arrays * window * (distill.steps * distill.batch + load.config.data.sequences)


def train_data_cost(load: Workload) -> Cost:
    settings = load.settings
    tokens = (settings.sequences + settings.held_out) * settings.length
    held = 16 * tokens if settings.test else 0  # examples are held as text
    return Cost(memory=held, waiting_seconds=tokens / 1e6, result_bytes=8 * tokens)


def train_cost(load: Workload) -> Cost:
    own, settings, shape = load.config.train, load.settings, load.shape
    assert own
    weights, processes = load.sizes.model_weights, own.gpus or load.config.gpus
    rows = own.micro_batch or usual_micro_batch(load.device, settings.length)
    tokens = min(rows, settings.optimizing.batch) * settings.length
    layer = tokens * (14 * load.widest + 36 * shape.width)
    recomputes = own.activation_checkpointing and not settings.latents
    kept = shape.layers * (4 * tokens * shape.width if recomputes else layer + 2 * load.held)
    # FSDP gathers the tables and one block, with their gradients.
    gathered = 8 * (load.sizes.table_weights + load.held) * (processes > 1)
    checkpoint = 4 * STATE_COPIES * weights
    step = kept + layer + 14 * tokens * shape.vocabulary + gathered
    passes = (
        (3 + recomputes) * settings.optimizing.steps * settings.optimizing.batch * settings.length
    )
    return Cost(
        memory=(checkpoint + 4 * weights) // processes + step,
        host_memory=6 * weights,  # each process loads the whole model
        saving_memory=checkpoint * load.on_gpu,
        operations=load.model_operations * passes,
        traffic=load.sizes.base_model_bytes,
        result_bytes=shape.bytes_per_weight * weights,
        checkpoint_bytes=checkpoint,
    )
