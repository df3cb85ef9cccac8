"""Files of real sizes for a hollow device: their large parts are holes, and traffic is counted."""

import json
import sys
from pathlib import Path

import torch

from gsqflow import files, tensor_files
from gsqflow.activations import chunks, stream
from gsqflow.jobs.checkpoints import CheckpointFile
from gsqflow.models.sources.checkpoint import TYPES, Checkpoint
from support.simulated_cuda.hollow import MOST_REAL
from support.simulated_cuda.state import state

ACTIVATIONS, OTHER = "bytes of activations", "other bytes"
MOST_REAL_BYTES = 4 * MOST_REAL
NAMES = {dtype: name for name, dtype in TYPES.items()}


def save_with_holes(tensors, path, metadata=None):
    header, end = {"__metadata__": metadata or {}}, 0
    for name, each in tensors.items():
        offsets = [end, end := end + each.nbytes]
        header[name] = {"dtype": NAMES[each.dtype], "shape": each.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with Path(path).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, each in tensors.items():
            if not each.is_meta and 0 < each.nbytes <= MOST_REAL_BYTES:
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(each.flatten().view(torch.uint8).numpy().data)
        file.truncate(8 + len(text) + end)
    state.counts[OTHER] += end


def hollow_out_files():
    read_stored, digest = Checkpoint.read_stored, files.file_digest
    read_chunk, write_chunk = chunks.read_chunk, chunks.write_chunk

    def read_tensor(checkpoint, key, rows=None):
        stored = checkpoint.stored[key]
        if stored.size <= MOST_REAL_BYTES:
            found = read_stored(checkpoint, key, rows)
        else:
            found = torch.empty(stored.shape, dtype=TYPES[stored.dtype])
            found = found if rows is None else found[rows.start : rows.stop]
        state.counts[OTHER] += found.nbytes
        return found

    def load_tensors(path, device):
        checkpoint = Checkpoint([path])
        return {key: checkpoint.read_stored(key).to(device) for key in checkpoint.stored}

    def digest_of_size(path):
        state.counts[OTHER] += (size := path.stat().st_size)
        return digest(path) if size <= MOST_REAL_BYTES else files.digest_of(size)

    def read_window(path, target, verify=True):
        state.counts[ACTIVATIONS] += len(target)
        return path.exists() if len(target) > MOST_REAL_BYTES else read_chunk(path, target, verify)

    def write_window(path, data):
        state.counts[ACTIVATIONS] += len(data)
        if len(data) <= MOST_REAL_BYTES:
            write_chunk(path, data)
        else:
            with path.open("wb") as file:
                file.truncate(len(data) + 4)

    def read_rows(own, _sequence, rows, _sums):
        stored = torch.empty(len(rows), own.stored_shape[-1], dtype=own.stored_type)
        state.counts[ACTIVATIONS] += stored.nbytes
        return own.on_device(stored)

    Checkpoint.read_stored, stream.Stream.read_rows = read_tensor, read_rows
    CheckpointFile._checksum = lambda *_: torch.zeros(1)
    tensor_files.save_file, tensor_files.load_file = save_with_holes, load_tensors
    stream.read_chunk, stream.write_chunk = read_window, write_window
    for name, module in list(sys.modules.items()):
        if name.startswith("gsqflow") and getattr(module, "file_digest", None) is digest:
            module.file_digest = digest_of_size
