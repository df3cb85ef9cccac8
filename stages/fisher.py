"""Find how much each calibration token matters in each layer, and what follows from that."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from gsqflow.device import portions
from gsqflow.methods.fisher.columns import column_scales
from gsqflow.methods.fisher.information import Information
from gsqflow.models.column_scales import ColumnScales
from gsqflow.planning.graph.fisher import FisherSettings
from gsqflow.planning.graph.result_files import STATISTICS, columns_file, outputs_file, shares_file
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics


@torch.enable_grad()
def run(settings: FisherSettings, io: JobIO) -> Metrics:
    model, tokens = io.model(), io.inputs["tokens"].tokens()
    stored_type = io.runtime.activation_type(model.weight_type)
    information = Information(model, len(tokens), settings.calibration.sequences, stored_type)
    io.runtime.supervisor.resume(information)
    at_once = portions(io.device).probed_windows(tokens.shape[1], model.width)
    for first in range(information.steps_done, len(tokens), at_once):
        seed = derive_seed(settings.calibration.seed, "fisher", first)
        with TemporaryDirectory(dir=io.folder) as folder:
            information.add(tokens[first : first + at_once], seed, Path(folder), io.report)
        if information.steps_done < information.steps:
            io.runtime.supervisor.after_step(information)

    io.save(STATISTICS, {"hessian": information.head_hessian()})
    for layer in range(len(model.blocks)):
        io.save(shares_file(layer), information.shares(layer))
        io.save(outputs_file(layer), information.output_costs(layer))
    for layer, parts in enumerate(column_scales(model, tokens, information.input_squares)):
        io.save(columns_file(layer), ColumnScales.tensors(parts))
    return {"tokens": tokens.numel()}
