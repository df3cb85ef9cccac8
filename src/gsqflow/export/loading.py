"""`gsqflow.load`: an export as a transformers model, whatever stock loading would make of it."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import DENSE, GGUF, GGUF_EXTRAS, HF, MLX
from gsqflow.export.gguf_extras import read_with_extras
from gsqflow.models.factored import placeholder, put_factors
from gsqflow.models.reasoning import read_reasoning
from gsqflow.models.shape import MLX_KEY, dtype_name, read_model_config
from gsqflow.models.skeleton import Skeleton
from gsqflow.models.sources import hub, model_files
from gsqflow.models.sources.checkpoint import CPU, Checkpoint
from gsqflow.models.thoughts import make_thinking


def load_model(source: str, dtype: Any, trust_remote_code: bool, **options: Any) -> Any:
    folder, gguf = _locate(source, trust_remote_code), None
    if folder.suffix == ".gguf" and not folder.is_dir():
        folder, gguf = _extras_of(folder), read_with_extras(folder, trust_remote_code)
    if (folder / model_files.ADAPTER_CONFIG).exists():
        raise GsqflowError(f"{folder} holds an adapter, which gsqflow.load wouldn't apply.")
    if MLX_KEY in read_model_config(folder):
        raise GsqflowError(
            f"{folder} is for MLX, so open it with `mlx_lm.load`. For transformers, add `dense` "
            "to `export`, which retrains nothing."
        )
    model = load_weights(folder, dtype, trust_remote_code, gguf, **options)
    if reasoning := read_reasoning(folder):
        make_thinking(model, reasoning)
    return model


def load_weights(
    folder: Path,
    dtype: Any,
    trust_remote_code: bool,
    gguf: Checkpoint | None = None,
    **options: Any,
) -> Any:
    """`gguf` takes the place of the folder's weights, and has only those that text needs."""
    dtype = _dtype(dtype or options.pop("torch_dtype", None), folder)
    skeleton = Skeleton(folder, CPU, trust_remote_code, all_towers=not gguf, checkpoint=gguf)
    checkpoint = skeleton.checkpoint

    weights: dict[str, torch.Tensor] = {}
    for experts in skeleton.experts.values():
        shapes = {stack: getattr(experts.module, stack).shape for stack in experts.projections}
        stacks = {stack: torch.empty(shape, dtype=dtype) for stack, shape in shapes.items()}
        for numbers in experts.slices:
            for stack, values in experts.read(numbers).items():
                stacks[stack][numbers.start : numbers.stop] = experts.layout.to_module(
                    stack, values
                )
        weights |= {f"{experts.name}.{stack}": values for stack, values in stacks.items()}
    for key in skeleton.loadable_keys():
        if key in checkpoint.factored:
            tensor = placeholder(checkpoint.shape(key), dtype)
        else:
            tensor = checkpoint.read(key)
            tensor = tensor.to(dtype) if key in checkpoint.quantized else tensor
        weights[key] = tensor.T if key in checkpoint.transposed else tensor
    # Moving a placeholder to another device would fill it in.
    device = _one_device(options.pop("device_map", None)) if checkpoint.factored else None

    model, report = type(skeleton.model).from_pretrained(
        None,
        config=skeleton.model.config,
        state_dict=weights,
        dtype=dtype,
        output_loading_info=True,
        **{"use_kernels": False} | options,  # on a GPU, it would fetch those from the hub
    )
    if missing := sorted(report["missing_keys"]):
        raise GsqflowError(f"The weight files in {folder} lack {missing[0]}.")
    for name, key in skeleton.source_keys.items():
        if key in checkpoint.factored:
            put_factors(model, name, checkpoint.read_parts(key))
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model if device is None else model.to(device)


def _one_device(device_map: Any) -> torch.device | None:
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if device_map == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return None if device_map is None else torch.device(device_map)
    except (TypeError, RuntimeError):
        raise GsqflowError("For binary factors, device_map must be `auto` or one device.") from None


def _dtype(asked: Any, folder: Path) -> torch.dtype:
    name = dtype_name(read_model_config(folder)) if asked in (None, "auto") else asked
    dtype = getattr(torch, name, None) if isinstance(name, str) else name
    if not isinstance(dtype, torch.dtype):
        raise GsqflowError(f"dtype must be auto, bfloat16, float16 or float32; got {asked!r}.")
    return dtype


def _extras_of(file: Path) -> Path:
    if not file.is_file():
        raise GsqflowError(f"There is no file {file.absolute()}.")
    if not (folder := file.with_name(GGUF_EXTRAS)).is_dir():
        raise GsqflowError(
            f"gsqflow.load needs the folder {GGUF_EXTRAS}/ beside {file}, as an output has it "
            f"beside its {GGUF.path}. If the output is of an earlier gsqflow, `gsqflow rerun "
            "CONFIG --stage export` adds it, and retrains nothing."
        )
    return folder


def _locate(source: str, with_code: bool) -> Path:
    """Return a model's folder, or a GGUF file."""
    path = Path(source)
    if path.suffix == ".gguf" and not path.is_dir():
        return path
    if not path.is_file() and hub.is_hub_id(source):
        folder = hub.hub_snapshot(source, None)
        hub.download_small_files(source, folder, with_code, with_adapter=False)
        hub.download_weights(source, folder)
        return folder
    for folder in (path, path / HF.path, path / DENSE.path):
        if (folder / model_files.CONFIG).exists():
            return folder
    others = (path / GGUF.path, *path.glob("*.gguf"), path / MLX.path)
    return next(filter(Path.exists, others), path)
