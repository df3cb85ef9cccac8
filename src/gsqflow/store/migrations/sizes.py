"""Sizes such as 4.1GB used to be read as a byte less. An output that began so keeps that size."""

from pydantic import ByteSize

from gsqflow.config.schema import Config, size_name
from gsqflow.config.variants import FOLDER, Sweep
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import read_manifest


def with_begun_sizes(sweep: Sweep) -> Sweep:
    """Return the sweep with the sizes that its outputs have, and the folders named after them."""
    configs = {}
    for name, config in sweep.configs.items():
        if size := config.target_bytes:
            earlier = config.model_copy(update={"target_size": ByteSize(size - 1)})
            earlier_name = name
            if name == size_name(size) and not config.output_folder.exists():
                earlier_name = size_name(size - 1)
                earlier.output = str(sweep.root / FOLDER / earlier_name)
            is_listed = earlier_name != name and earlier_name in sweep.configs
            if not is_listed and _has_begun(earlier):
                name, config = earlier_name, earlier
        configs[name] = config
    return Sweep(sweep.root if sweep.has_variants else configs[""].output_folder, configs)


def _has_begun(config: Config) -> bool:
    manifest = read_manifest(Layout(config.output_folder))
    return manifest is not None and manifest.config.target_bytes == config.target_bytes
