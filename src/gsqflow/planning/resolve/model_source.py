"""Where the model is, and the digests by which keys know it."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.files import digest_of
from gsqflow.models.shape import ModelShape
from gsqflow.models.sources import hub, model_files
from gsqflow.models.sources.model_files import CONFIG, INDEX
from gsqflow.planning.resolve.fingerprints import Fingerprints, digest_in
from gsqflow.planning.resolve.origin import card_values


class ModelSource(BaseModel):
    folder: Path
    revision: str | None  # the commit, for a hub model
    digest: str  # of the weights, config and tokenizer
    extras_digest: str  # of the files that are copied into the export
    template_digest: str | None = None  # of the chat template, which is among those
    card_digest: str | None = None  # of the licence and base models that a folder's card states
    shape: ModelShape

    def fetch(self, config: Config) -> None:
        """Download a hub model, and refuse a folder that a run couldn't go through with."""
        trust = config.trust_remote_code
        if self.revision:
            hub.download_small_files(config.model, self.folder, trust, config.adapter == "merge")
        model_files.check_adapter(self.folder, config.adapter)
        model_files.check_tokenizer_code(self.folder, trust)
        model_files.check_links(self.folder, trust)
        if config.train and config.train.init == "random":
            return
        if self.revision:
            hub.download_weights(config.model, self.folder)
        if config.train and not model_files.weight_names(self.folder):
            raise GsqflowError(
                f"{config.model} has no safetensors weights. To train it from random ones, set "
                "`train: {init: random}`."
            )
        model_files.weight_files(self.folder)


def hub_source(config: Config, folder: Path, shape: ModelShape) -> ModelSource:
    commit = folder.name
    return ModelSource(
        folder=folder,
        revision=commit,
        digest=f"{commit}+adapter" if config.adapter == "merge" else commit,
        extras_digest=commit,
        template_digest=commit,
        shape=shape,
    )


@dataclass(frozen=True)
class LocalModel:
    folder: Path
    core: list[Path]  # the files that the usual names find
    further: list[Path]  # weights that only config.json or the index leads to
    extras: list[Path]

    @classmethod
    def of(cls, config: Config, folder: Path) -> "LocalModel":
        patterns = [CONFIG, "*.safetensors", INDEX, *model_files.TOKENIZER_FILES]
        patterns += model_files.CODE_FILES if config.trust_remote_code else ()
        patterns += [model_files.ADAPTER_CONFIG] if config.adapter == "merge" else ()
        core = model_files.matching(folder, patterns)
        names = {*model_files.weight_names(folder), model_files.named_weights(folder) or INDEX}
        further = sorted(p for p in (folder / n for n in names) if p.is_file() and p not in core)
        return cls(folder, core, further, model_files.matching(folder, model_files.EXTRA_FILES))

    @property
    def paths(self) -> list[Path]:
        return [*self.core, *self.further, *self.extras]

    def source(self, shape: ModelShape, files: Fingerprints) -> ModelSource:
        templates = [path for path in self.extras if "chat_template" in path.name]
        return ModelSource(
            folder=self.folder,
            revision=None,
            digest=self.digest([*self.core, *self.further], files),
            extras_digest=self.digest(self.extras, files),
            template_digest=self.digest(templates, files),
            card_digest=digest_of(stated) if (stated := card_values(self.folder)) else None,
            shape=shape,
        )

    def digest(self, paths: list[Path], files: Fingerprints) -> str:
        return digest_of(
            {p.relative_to(self.folder).as_posix(): digest_in(files, p) for p in paths}
        )
