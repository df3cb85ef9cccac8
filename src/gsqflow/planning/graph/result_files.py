"""The names of the files within results."""

TOKENS = "tokens.safetensors"
CONVERSATIONS = "conversations.jsonl"
STATISTICS = "statistics.safetensors"
WEIGHTS = "weights.safetensors"
UNROUNDED = "unrounded.safetensors"
PACKED = "packed.safetensors"
LOSSES = "losses.safetensors"
METRICS, SAMPLES, ANSWERS = "metrics.json", "samples.json", "answers.jsonl"
BASE_GGUF, PROJECTOR, PLACES = "base.gguf", "mmproj.gguf", "places.json"
TRIMMED_GGUF = "trimmed.gguf"
STAGE_MODEL, TRAINED_MODEL = "model", "trained"  # the folders of a stage of training, and the last
REWRITTEN_MODEL = "model"
EXAMPLES = {split: f"{split}.jsonl" for split in ("training", "held_out", "test")}
COSTS = "costs.json"
LAYERS_TABLE, EXPERTS_TABLE = "layers.csv", "experts.csv"


def packed_shard(shard: int) -> str:
    return f"experts-{shard:03d}.safetensors"


def shares_file(layer: int) -> str:
    return f"shares-{layer:03d}.safetensors"


def outputs_file(layer: int) -> str:
    return f"outputs-{layer:03d}.safetensors"


def columns_file(layer: int) -> str:
    return f"columns-{layer:03d}.safetensors"


def teacher_array(layer: int) -> str:
    return f"{layer:03d}.zarr"


def distilled_folder(layer: int) -> str:
    return f"layers/{layer:03d}"
