"""The stage that embeds the calibration windows, and so makes the first layer's inputs."""

from collections.abc import Mapping

from gsqflow.config.schema import EMBEDDING, HEAD, PER_LAYER
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import LAYER_INPUTS, Stage
from gsqflow.planning.resolve.spec import Spec


class CaptureSettings(Settings):
    gguf: str | None  # the digest of a file that is refined
    in_int8: bool  # all later activations are stored as these are


CAPTURE = Stage(
    name="capture",
    settings=CaptureSettings,
    inputs=("tokens", "tables"),
    output=LAYER_INPUTS,
)


def capture_job(spec: Spec, tokens: Mapping[str, Job], tables: Mapping[str, Job]) -> Job:
    calibration, *others = tokens.values()
    embedding = tables.get(HEAD if spec.model.shape.tied else EMBEDDING)
    reads = {"tokens": calibration} | ({"tables/embedding": embedding} if embedding else {})
    reads |= {f"tables/{PER_LAYER}": tables[PER_LAYER]} if PER_LAYER in tables else {}
    in_int8 = spec.config.activation_type == "int8"
    settings = CaptureSettings(gguf=spec.refined_digest, in_int8=in_int8)
    # Waiting for the other texts finds their faults now, and not days later.
    return make_job(CAPTURE, settings, reads=reads, after=tuple(others))
