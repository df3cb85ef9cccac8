"""Where the user's own files lie. Keys know them by their contents, and never by their paths."""

from pathlib import Path

from gsqflow.evaluation.tasks import servers_of
from gsqflow.gguf import pinned_converter
from gsqflow.planning.resolve.origin import origin_of
from gsqflow.planning.resolve.spec import Spec


class UserFiles:
    def __init__(self, spec: Spec, trained: Path | None, rewritten: Path | None = None) -> None:
        """`trained` and `rewritten` are the folders of those stages, for the jobs behind them."""
        config, gguf, chat = spec.config, spec.config.gguf, spec.config.self_chat
        self.original_model = trained or spec.model.folder  # which the scores go by
        self.model = rewritten or self.original_model
        self.is_rewritten = bool(rewritten)  # if so, `model` has no weight files
        self.shape = spec.model.shape if rewritten else spec.original_shape
        self.growth = self.shape.weights / spec.original_shape.weights  # by padding
        self.trust_remote_code = config.trust_remote_code
        self.merges_adapter = config.adapter == "merge" and not rewritten
        self.origin = origin_of(config, spec.model.folder, spec.model.revision)
        self.workdir = spec.workdir  # what the config's relative paths start from
        self.init_gguf = spec.init_gguf  # the GGUF file that the run refines
        self.base_gguf = spec.workdir / gguf.base if gguf.base else None
        self._converter = gguf.converter
        self.has_pinned_converter = gguf.converter == pinned_converter.PINNED
        self.baseline_files = {n: spec.workdir / path for n, path in config.baseline_files.items()}
        self.chat_prompts = spec.workdir / chat.prompts if chat.prompts else None
        self.chat_server, self.task_servers = chat.server, servers_of(config.eval)
        # `train_data` tries the later texts, and refuses by these. No result depends on them.
        self.splits, self.distill_held_out = config.splits, config.distill_held_out
        self.states_train_length = "length" in spec.stated.get("train", {}).get("data", {})
        splits = config.splits
        if training := config.texts.get("train.data"):
            splits["training"] = training
        self.texts = {split: spec.pinned_parts(text) for split, text in splits.items()}
        self.text_files = {source: spec.text_paths(source) for source in spec.text_files}
        # Each task's definition and data, unless lm-eval has it.
        self.task_files = {
            task: [spec.workdir / name for name in names] for task, names in spec.tasks.items()
        }

    @property
    def converter(self) -> Path:
        """llama.cpp's script. The pinned one is in its cache by now, unless that was cleared."""
        if self.has_pinned_converter:
            return pinned_converter.fetch()
        return self.workdir / str(self._converter)

    def task_file(self, task: str) -> Path | None:
        return next(iter(self.task_files[task]), None)
