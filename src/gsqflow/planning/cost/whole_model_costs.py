"""What it costs to train the whole model, in `distill` and in `train`."""

import math
from dataclasses import replace

from gsqflow.config.distill import TRIAL_RATES
from gsqflow.planning.cost.first_costs import TOKENIZED_PER_SECOND
from gsqflow.planning.cost.workload import (
    BF16,
    FP32,
    INT64,
    LOADED,
    SCORED_LOGIT,
    TRAINING_PASSES,
    Cost,
    Workload,
)
from gsqflow.portions import PROFILES, usual_micro_batch

STATE_BYTES = 4 * FP32  # of a trained number: its value, Adam's two moments, and its best value
PINNED_SPEED = 2e10  # bytes a second, from the host to a GPU


def teacher_cost(load: Workload) -> Cost:
    shape, text = load.shape, load.config.distill_text or load.config.data
    tokens = (text.sequences + text.held_out + load.config.distill_held_out) * text.length
    arrays = shape.layers if load.settings.all_layers else 1
    result = arrays * tokens * shape.width * load.sizes.activation_bytes
    return replace(load.forward(tokens), result_bytes=result)


def distill_cost(load: Workload) -> Cost:
    config, sizes, distill = load.config, load.sizes, load.config.distill
    trained = sizes.quantized_weights // _weights_per_scale(load)
    if distill.train == "codes":
        signs, latents = 8 * sizes.packed_model_bytes, sizes.quantized_weights
        trained += signs if config.quant.is_factored else latents
    checkpoint = STATE_BYTES * trained
    held_out = config.data.held_out + config.distill_held_out
    trials = 0 if distill.rate else len(TRIAL_RATES)  # at most
    steps = distill.steps + trials * distill.trial_steps
    checks = (2 + trials + distill.steps // distill.validation_steps) * held_out
    live = distill.teacher == "live" and distill.losses.needs_teacher
    # In forward passes. A step runs the student again for its gradients.
    windows = (TRAINING_PASSES + 1 + live) * steps * distill.batch + (1 + live) * checks
    processes, frozen = distill.gpus or config.gpus, _frozen_bytes(load, live)
    two_sets = bool(load.job.inputs("tables") or config.init_gguf)  # the student's own tables
    tables = load.held_table_bytes * (1 + two_sets)
    # One GPU leaves the best values on the host, and the frozen weights for which it has no room.
    offloads = load.on_gpu and processes == 1
    best = FP32 * trained * offloads
    needed = tables + _step_bytes(load) + (checkpoint + FP32 * trained - best) // processes
    needed += 0 if offloads else frozen // processes
    spare = min(frozen, load.room(needed + load.portions.training_pass // 2)) * offloads
    passes = 2 * steps * math.ceil(distill.batch / _micro_batch(load)) + checks
    starting = load.table_bytes + tables // 2 * two_sets + 3 * FP32 * trained // processes
    parked = _input_bytes(load) * load.portions.parks_inputs
    return Cost(
        memory=max(needed, starting),
        spare_memory=spare,
        host_memory=load.stored_table_bytes + (frozen + best) * offloads + parked,
        saving_memory=checkpoint // processes * load.on_gpu,
        operations=load.model_operations * windows * config.data.length,
        traffic=sizes.base_model_bytes * (1 + live) + _packed_bytes(load) + _teacher_traffic(load),
        waiting_seconds=passes * (frozen - spare) * offloads / PINNED_SPEED,
        result_bytes=_packed_bytes(load) if distill.train == "codes" else BF16 * trained,
        checkpoint_bytes=checkpoint,
    )


def _weights_per_scale(load: Workload) -> int:
    if load.config.chooses_types or load.config.init_gguf:
        # Blocks of 256 have one or two scales. Rows that those don't fit take blocks of 32.
        return 32 if load.shape.width % 256 else 128
    return load.config.quant.group_within(0) or load.shape.width


def _frozen_bytes(load: Workload, with_teacher: bool) -> int:
    blocks = load.sizes.model_weights - load.sizes.table_weights
    unquantized = max(0, blocks - load.sizes.quantized_weights) + blocks * with_teacher
    return _packed_bytes(load) + load.figures.weight_bytes * unquantized


def _packed_bytes(load: Workload) -> int:
    return sum(load.sizes.pack_bytes(load.sizes.whole_layer(n)) for n in load.sizes.choices)


def _micro_batch(load: Workload) -> int:
    usual = usual_micro_batch(load.device, load.config.data.length)
    return min(load.config.distill.batch, load.config.distill.micro_batch or usual)


def _saved_bytes(load: Workload, tokens: int) -> int:
    """Return the activations that one layer keeps for its gradients."""
    return load.widening * tokens * load.token_bytes(per_widest=14, per_width=36)


def _step_bytes(load: Workload) -> int:
    """Return those of the activations, of the layer that is being run, and of some logits."""
    tokens, shape = _micro_batch(load) * load.config.data.length, load.shape
    # Its weights are dequantized, cast for the matmuls, and given gradients.
    whole = (2 * FP32 + BF16) * load.held + _saved_bytes(load, tokens)
    logits = SCORED_LOGIT * min(tokens * shape.vocabulary, PROFILES[load.device].distilled_logits)
    if not load.config.distill.activation_checkpointing:
        return shape.layers * whole + logits
    return _input_bytes(load) * (not load.portions.parks_inputs) + max(whole, logits)


def _input_bytes(load: Workload) -> int:
    """Return those of all layers' inputs, which wait for the backward pass."""
    return (
        FP32 * _micro_batch(load) * load.config.data.length * load.shape.width * load.shape.layers
    )


def _teacher_traffic(load: Workload) -> int:
    if "teacher" not in load.job.reads:
        return 0
    distill, shape = load.config.distill, load.shape
    window = load.config.data.length * shape.width * load.sizes.activation_bytes
    arrays = shape.layers if distill.losses.hidden else 1
    return arrays * window * (distill.steps * distill.batch + load.config.data.sequences)


def train_data_cost(load: Workload) -> Cost:
    settings = load.settings
    tokens = (settings.sequences + settings.held_out) * settings.length
    held = 2 * INT64 * tokens if settings.test else 0  # examples are held as text
    return Cost(
        memory=held, waiting_seconds=tokens / TOKENIZED_PER_SECOND, result_bytes=INT64 * tokens
    )


def train_cost(load: Workload) -> Cost:
    train, settings, shape = load.config.train, load.settings, load.shape
    assert train
    weights, processes = load.sizes.model_weights, train.gpus or load.config.gpus
    rows = train.micro_batch or usual_micro_batch(load.device, settings.length)
    tokens = min(rows, settings.optimizing.batch) * settings.length
    layer = _saved_bytes(load, tokens)
    recomputes = train.activation_checkpointing and not settings.latents
    kept = shape.layers * (FP32 * tokens * shape.width if recomputes else layer + BF16 * load.held)
    # FSDP gathers the tables and one block, with their gradients.
    gathered = 2 * FP32 * (load.sizes.table_weights + load.held) * (processes > 1)
    checkpoint = STATE_BYTES * weights
    logits = (LOADED + 2 * FP32) * tokens * shape.vocabulary  # with probabilities and gradients
    trained_tokens = settings.optimizing.steps * settings.optimizing.batch * settings.length
    return Cost(
        memory=(checkpoint + FP32 * weights) // processes + kept + layer + logits + gathered,
        host_memory=LOADED * weights,  # each process loads the whole model
        saving_memory=checkpoint * load.on_gpu,
        operations=load.model_operations * ((TRAINING_PASSES + recomputes) * trained_tokens),
        traffic=load.sizes.base_model_bytes,
        result_bytes=shape.bytes_per_weight * weights,
        checkpoint_bytes=checkpoint,
    )


def trained_cost(load: Workload) -> Cost:
    """The copy at the top of the output folder."""
    size = load.sizes.base_model_bytes
    return Cost(traffic=2 * size, result_bytes=size)
