"""What planning needs to know before the model can write conversations."""

from pathlib import Path

from gsqflow.config.schema import Config, SelfChat
from gsqflow.config.text import SELF_CHAT
from gsqflow.errors import GsqflowError
from gsqflow.json_values import read_json_object
from gsqflow.models.sources import hub
from gsqflow.text.prompts import chat_prompts

TEMPLATE, SETTINGS = "chat_template.jinja", ("tokenizer_config.json", "chat_template.json")


def has_chat_template(model: str, folder: Path) -> bool:
    if hub.is_hub_id(model) and not _holds_template(folder):
        hub.download(model, folder, [TEMPLATE, *SETTINGS])
    return _holds_template(folder)


def _holds_template(folder: Path) -> bool:
    if (folder / TEMPLATE).is_file():
        return True
    paths = (folder / name for name in SETTINGS)
    return any(path.is_file() and read_json_object(path).get("chat_template") for path in paths)


def check_self_chat(config: Config, folder: Path, earlier: Config | None) -> None:
    own = config.self_chat
    if not any(text.share_of(SELF_CHAT) for text in config.texts.values()):
        if own != SelfChat():
            raise GsqflowError("self_chat: no text uses this. Set `data: {source: self_chat}`.")
        return
    if not has_chat_template(config.model, folder):
        raise GsqflowError(
            f"`self_chat` needs a chat template, and {config.model} has none. Use `self`."
        )
    # Those of an earlier run are left to `converse`, so they never block an output that is past it.
    if own.prompts and not (earlier and earlier.self_chat.prompts == own.prompts):
        chat_prompts(Path(own.prompts))
