"""Let llama-imatrix measure the importance of each input, on our calibration windows."""

import torch

from gsqflow.evaluation.stock_files import importance_matrix
from gsqflow.planning.graph.baseline import IMPORTANCE, ImatrixSettings
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.text.windows import opening_tokens

# llama-imatrix refuses fewer than two windows, and may split the text into fewer tokens than we do.
LEAST_WINDOWS = 4


def run(settings: ImatrixSettings, io: JobIO) -> Metrics:
    windows, tokenizer = io.inputs["tokens"].tokens()[: settings.sequences], io.tokenizer()
    rows = windows.tolist() * -(-LEAST_WINDOWS // len(windows))
    # llama.cpp puts the start token before the whole text itself.
    rows[0] = rows[0][len(opening_tokens(tokenizer)) :]
    decoded = (tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in rows)
    (text := io.folder / "calibration.txt").write_text("".join(decoded), "utf-8", newline="")
    length, threads = windows.shape[1], torch.get_num_threads()
    on_cpu = ["--device", "none"] if io.device.type == "cpu" else []
    with io.original_gguf(settings.name) as original:
        importance_matrix(original, text, length, io.folder / IMPORTANCE, threads, *on_cpu)
    text.unlink()
    return {"windows": len(windows), "length": length}
