"""Find how much each calibration token matters in each layer, and the Hessian of the head."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from gsqflow.activations.statistics import is_finite
from gsqflow.device import portions
from gsqflow.errors import GsqflowError
from gsqflow.methods.fisher.information import Information
from gsqflow.planning.graph.fisher import FisherSettings
from gsqflow.planning.graph.result_files import STATISTICS, outputs_file, shares_file
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics


@torch.enable_grad()
def run(settings: FisherSettings, io: JobIO) -> Metrics:
    model, tokens = io.model(), io.inputs["tokens"].tokens()
    information = Information(model, io.runtime.activation_type(model.weight_type))
    rounds = tokens.split(portions(io.device).probed_windows(tokens.shape[1], model.width))

    def report(number: int, done: int, total: int) -> None:
        io.report(number * total + done, len(rounds) * total)

    for number, windows in enumerate(rounds):
        seed = derive_seed(settings.calibration.seed, "fisher", number)
        with TemporaryDirectory(dir=io.folder) as folder:
            information.add(windows, seed, Path(folder), partial(report, number))

    if not is_finite(hessian := information.head.hessian):
        raise GsqflowError("The Hessian of the head holds NaN or infinite values.")
    io.save(STATISTICS, {"hessian": hessian})
    for layer in range(len(model.blocks)):
        io.save(shares_file(layer), information.shares(layer))
        io.save(outputs_file(layer), information.output_costs(layer))
    return {"tokens": tokens.numel()}
