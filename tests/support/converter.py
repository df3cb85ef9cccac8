"""llama.cpp's converter, as `make converter` fetches it. As a script, it takes our tiny models.

The converter knows a tokenizer by a hash of a real one's output, so it is told to write a tiny
one as GPT-2's. All that it does to weights and settings is its own.
"""

import runpy
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".converter"
SCRIPT = FOLDER / "convert_hf_to_gguf.py"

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
