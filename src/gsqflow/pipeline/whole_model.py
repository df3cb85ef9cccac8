"""Projected costs of the jobs that hold all layers at once: distillation and tasks."""

from gsqflow.pipeline.job import Job
from gsqflow.pipeline.plan import Plan
from gsqflow.pipeline.sizes import Sizes

STATE_COPIES = 4  # of what is trained: its values, Adam's two moments, and the best so far
LOGITS_PER_CODE = 4
# A task's size is unknown before it is loaded. The largest of the preset have about these.
QUESTIONS, TOKENS_PER_QUESTION = 10_000, 500


class WholeModelCosts:
    def __init__(self, plan: Plan, sizes: Sizes) -> None:
        self._config, self._shape, self._sizes = plan.config, plan.spec.model.shape, sizes
        text, distill = self._config.distill_text or self._config.data, self._config.distill
        self.tokens = (text.sequences + text.held_out) * text.length
        quant, weights = self._config.quant, sizes.quantized_weights
        trained = weights // (quant.group_within(0) or self._shape.width)
        if distill.train == "codes":
            trained += (
                8 * sizes.packed_model_bytes if quant.is_factored else LOGITS_PER_CODE * weights
            )
        self.checkpoint_bytes = 4 * STATE_COPIES * trained
        blocks = sizes.model_weights - sizes.table_weights
        live = distill.teacher == "live" and distill.losses.needs_teacher
        frozen = sizes.packed_model_bytes + 4 * (blocks - weights) + 4 * blocks * live
        # A layer's input is kept, or else all that is computed within it.
        kept = 4 * self._shape.width * (3 if distill.activation_checkpointing else 32)
        activations = (
            kept * self._shape.layers * max(4096, text.length * (distill.micro_batch or 1))
        )
        dense = 0 if distill.activation_checkpointing else 8 * weights
        # Of all its processes together.
        self.memory_bytes = frozen + self.checkpoint_bytes + 4 * trained + activations + dense

    def result_bytes(self, job: Job) -> int:
        if job.stage == "distill":
            return self._sizes.packed_model_bytes
        arrays = self._shape.layers if job.settings["all_layers"] else 1
        return arrays * self.tokens * self._shape.width * self._shape.bytes_per_weight

    def work(self, stage: str) -> tuple[int, int]:
        """Return operations, and bytes read or written."""
        distill, data = self._config.distill, self._config.data
        checks = 2 + distill.steps // distill.validation_steps
        passes = {
            "teacher": 2 * self.tokens,
            "distill": data.length
            * (8 * distill.steps * distill.batch + 4 * checks * data.held_out),
            "task": 4 * TOKENS_PER_QUESTION * (self._config.eval.limit or QUESTIONS),
        }
        return 2 * self._sizes.model_weights * passes[stage], 4 * self._sizes.base_model_bytes
