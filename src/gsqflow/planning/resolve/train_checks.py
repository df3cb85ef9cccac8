"""What planning settles and refuses of `train`, before the model is there."""

from pathlib import Path

from gsqflow.config.defaults import Values
from gsqflow.config.schema import Config
from gsqflow.config.text import TRAIN_EXAMPLES
from gsqflow.config.train import Train
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import exports_of
from gsqflow.methods.train.examples import holds_examples, read_examples
from gsqflow.models.reasoning import LATENT_TOKENS
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.options import check_whole_model_training
from gsqflow.text.sources import find_files

RECURRENT = ("linear_attn.", "mixer.", "mamba.")  # the linears of layers that keep a state


def trains_on_examples(train: Train | None) -> bool:
    """Whether its data are questions and answers, and not text or conversations."""
    if not train or not (text := train.data.text):
        return bool(train)
    files = find_files("train.data", text)
    kinds = [
        not part.text_field and any(holds_examples(Path(name)) for name in files[part.source][:1])
        for part in text.parts
    ]
    if any(kinds) and len(kinds) > 1:
        raise GsqflowError(
            "train.data.source: examples can't be part of a mixture. Name their files with one "
            "folder or glob."
        )
    if train.curriculum and not kinds[0]:
        raise GsqflowError(
            "train.curriculum needs examples: `graphs`, or files whose records have a `question`, "
            "`steps` and an `answer`."
        )
    if train.curriculum:
        examples = (
            each for name in files[text.parts[0].source] for each in read_examples(Path(name))
        )
        if not any(example.steps for example in examples):
            raise GsqflowError("train.curriculum replaces steps, and no example has any `steps`.")
    return kinds[0]


def example_texts(stated: Config, train: Train) -> Values:
    """Return the examples as the text of calibration and of the KL, where the user names none."""
    text = {"source": TRAIN_EXAMPLES, "length": train.data.length + _thought_tokens(train)}
    sections = {"data": stated.data, "eval": stated.eval}
    return {key: text for key, said in sections.items() if "source" not in said.model_fields_set}


def _thought_tokens(train: Train) -> int:
    return train.latents and train.latents + 2  # with their markers


def trained_shape(shape: ModelShape, train: Train | None) -> ModelShape:
    if not train:
        return shape
    vocabulary = shape.vocabulary + len(LATENT_TOKENS) * bool(train.latents)
    return shape.model_copy(update={"vocabulary": vocabulary, "latents": train.latents})


def check_train(config: Config, shape: ModelShape, has_examples: bool) -> None:
    for key, text in config.texts.items():
        if text.share_of(TRAIN_EXAMPLES) and not has_examples:
            raise GsqflowError(f"{key}.source: `{TRAIN_EXAMPLES}` needs `train` with examples.")
    serves = config.eval.server or config.eval.base_server
    if serves and (shape.latents or (has_examples and config.eval.answers)):
        raise GsqflowError(
            "A server can't ask as the model was trained to be asked. Leave out eval.server and "
            "eval.base_server."
        )
    if shape.latents and all(export.engine for export in exports_of(config.export)):
        raise GsqflowError(
            "This model answers after latent thoughts, which nothing gives a GGUF file. Set "
            "`export: [gguf, dense]`, for a folder that `gsqflow.load` runs."
        )
    if not (train := config.train):
        return
    untrained = {"init.gguf": config.init_gguf, "gguf.base": config.gguf.base}
    if named := [key for key, path in untrained.items() if path]:
        raise GsqflowError(
            f"{named[0]} holds the weights from before `train`. Train first, with "
            "`--until trained`, and make that file from trained/."
        )
    if config.adapter:
        raise GsqflowError("`train` takes a model without an adapter. Merge or remove that first.")
    for stage in train.stages[:2]:
        check_whole_model_training("train", train.optimizing(stage), config)
    if shape.positions and train.data.length + _thought_tokens(train) > shape.positions:
        thoughts = f", and the latents take {_thought_tokens(train)} more" * bool(train.latents)
        raise GsqflowError(
            f"train.data.length is {train.data.length}{thoughts}, but the model takes "
            f"{shape.positions} tokens."
        )
    if train.latents and any(name.startswith(RECURRENT) for kind in shape.kinds for name in kind):
        raise GsqflowError(
            f"Latent thoughts need gradients through a cache, which {shape.text_family}'s "
            "recurrent layers don't give. Choose another `train.curriculum.mode`."
        )
