"""Score the refined model and the file that it came from on held-out text, and keep the better."""

from gsqflow.evaluation.scoring import score
from gsqflow.log import logger
from gsqflow.planning.graph.finish import CompareSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: CompareSettings, io: JobIO) -> Metrics:
    windows, original = io.inputs["tokens"].tokens()[settings.calibration.sequences :], io.model()
    models = io.quantized_model(settings.layers), io.model(checkpoint=io.init_gguf.file)
    refined, file = (score(model, original, windows, io.report)["kl"] for model in models)
    if not refined < file:
        logger.warning(
            "Refining didn't lower the KL on held-out text (%.4g, from %.4g), so the export "
            "keeps the file's weights. More calibration text may help.",
            *(refined, file),
        )
    return {"file_kl": file, "refined_kl": refined, "kept": "refined" if refined < file else "file"}
