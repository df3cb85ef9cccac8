# Quantize a language model with GSQ. docs/pipeline.md explains the stages, and
# docs/snakemake.md the targets, Snakemake's flags, and use as a module.

from gsqflow.driver.flow import open_flow

flow = open_flow(workflow, config)


wildcard_constraints:
    key="[0-9a-f]{16}",
    layer=r"\d+",
    shard=r"\d+",
    phase="(-[a-z]+)?",
    variant=flow.variant_pattern,


rule all:
    input:
        jobs=flow.targets,
        results=lambda wildcards: [report(f, category="gsqflow") for f in flow.reported(wildcards)],
    localrule: True


rule allocation:
    """Stop once `target_bits` or `target_size` has made its choice."""
    input:
        allocate=flow.allocations,
    localrule: True


include: "rules/train.smk"
include: "rules/base_file.smk"
include: "rules/prepare.smk"
include: "rules/rewrite.smk"
include: "rules/allocation.smk"
include: "rules/tables.smk"
include: "rules/layers.smk"
include: "rules/experts.smk"
include: "rules/factors.smk"
include: "rules/distill.smk"
include: "rules/finish.smk"
include: "rules/baseline.smk"
include: "rules/files.smk"
