# Quantize a language model with GSQ. docs/pipeline.md explains the stages.

from gsqflow.driver.flow import open_flow

flow = open_flow(workflow)


wildcard_constraints:
    key="[0-9a-f]{16}",
    layer=r"\d+",
    shard=r"\d+",
    phase="(-[a-z]+)?",
    variant=flow.variant_pattern,


rule all:
    input:
        flow.targets,
    localrule: True


rule allocation:
    """Stop once `target_bits` has chosen the bits."""
    input:
        flow.allocations,
    localrule: True


include: "rules/prepare.smk"
include: "rules/budget.smk"
include: "rules/layers.smk"
include: "rules/experts.smk"
include: "rules/factors.smk"
include: "rules/distill.smk"
include: "rules/finish.smk"


onstart:
    flow.on_start()


onsuccess:
    flow.on_end(succeeded=True)


onerror:
    flow.on_end(succeeded=False)
