"""Where the user's own files lie. Keys know them by their contents, and never by their paths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.spec import Spec


@dataclass(frozen=True)
class UserFiles:
    model: Path
    shape: ModelShape
    trust_remote_code: bool
    merges_adapter: bool
    workdir: Path  # what the config's relative paths start from
    init_gguf: Path | None  # the GGUF file that the run refines
    base_gguf: Path | None  # the converter's file, if the user has made it
    converter: Path | None
    chat_prompts: Path | None  # of `self_chat`
    chat_server: str | None  # its address
    texts: dict[str, list[str]]  # the names of each split's sources
    text_files: dict[str, list[Path]]  # by source
    task_files: dict[str, list[Path]]  # each task's definition and data, unless lm-eval has it

    @classmethod
    def of(cls, spec: Spec, trained: Path | None) -> Self:
        """`trained` is the folder that `train` has made, for the jobs that follow it."""
        splits, gguf, chat = spec.config.splits, spec.config.gguf, spec.config.self_chat
        if training := spec.config.texts.get("train.data"):
            splits["training"] = training
        return cls(
            model=trained or spec.model.folder,
            shape=spec.model.shape,
            trust_remote_code=spec.config.trust_remote_code,
            merges_adapter=spec.config.adapter == "merge",
            workdir=spec.workdir,
            init_gguf=spec.init_gguf,
            base_gguf=spec.workdir / gguf.base if gguf.base else None,
            converter=spec.workdir / gguf.converter if gguf.converter else None,
            chat_prompts=spec.workdir / chat.prompts if chat.prompts else None,
            chat_server=chat.server.url if chat.server else None,
            texts={split: [part.source for part in text.parts] for split, text in splits.items()},
            text_files={source: spec.text_paths(source) for source in spec.text_files},
            task_files={task: [spec.workdir / n for n in own] for task, own in spec.tasks.items()},
        )

    def task_file(self, task: str) -> Path | None:
        return next(iter(self.task_files[task]), None)
