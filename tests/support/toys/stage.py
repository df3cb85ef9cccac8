"""The pieces of a toy stage, which counts the ones among the codes of all packed layers."""

DECLARATION = """

class TallySettings(PackedLayers):
    unit: str


TALLY = Stage(
    name="tally",
    settings=TallySettings,
    inputs=("packs", "tables"),
    files=("tally.txt",),
    published=("tally.txt",),
    uses_gpu=never,
)


def tally_job(model):
    return model.job(TALLY, TallySettings(layers=model.layers, unit="ones"), {})
"""
# In place of the first, the graph gets the second.
JOBS = "jobs += score_jobs(model)", "jobs += [tally_job(model)] + score_jobs(model)"
JOBS_IMPORT = "from gsqflow.planning.graph.finish import tally_job\n"
COST = "def tally_cost(load): return Cost(memory=123 << 30)\n"
RULE = """

rule tally:
    input:
        packs=flow.reads("packs"),
        after=flow.waits_for,
    output:
        flow.path("tally/{key}.done"),
    log:
        flow.log("tally-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("tally")
"""
SCRIPT = """
from gsqflow.formats.block import QuantizedBlock


def run(settings, io):
    blocks = [QuantizedBlock.from_packed(p.load("packed.safetensors")) for p in io.several("packs")]
    count = sum(int((w.codes == 1).sum()) for block in blocks for w in block.linears.values())
    (io.folder / "tally.txt").write_text(f"{count} {settings.unit}")
    return {"count": count}
"""
