"""Reading what the stage `fisher` has stored."""

from safetensors.torch import load_file


def stored_shares(project, layer):
    stored = load_file(project.output / f"fisher/shares-{layer:03d}.safetensors")
    return {name: tensor.float() for name, tensor in stored.items()}
