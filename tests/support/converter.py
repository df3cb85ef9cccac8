"""llama.cpp's converter, from the cache. As a script, it takes our tiny models.

The converter knows a tokenizer by a hash of a real one's output, so it is told to write a tiny
one as GPT-2's. All that it does to weights and settings is its own.
"""

import runpy
import sys

from gsqflow.gguf import pinned_converter

FOLDER = pinned_converter.cache_folder()
SCRIPT = FOLDER / pinned_converter.SCRIPT


def require():
    from support.needs import lacking  # which a script doesn't find

    if not pinned_converter.is_cached():
        lacking("llama.cpp's converter isn't there: run `gsqflow fetch-converter`")


if __name__ == "__main__":
    sys.path[:1] = [str(FOLDER), str(FOLDER / "gguf-py")]
    import conversion
    from conversion.base import TextModel

    def with_plain_vocabulary(*args, own=conversion.get_model_class, **options):
        kind = own(*args, **options)
        kind.set_vocab = TextModel._set_vocab_gpt2
        return kind

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    conversion.get_model_class = with_plain_vocabulary
    runpy.run_path(str(SCRIPT), run_name="__main__")
