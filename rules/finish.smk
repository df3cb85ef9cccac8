rule export:
    """Assemble the model folder."""
    input:
        flow.inputs,
    output:
        flow.path("export/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule evaluate:
    """Score the exported files against the original model."""
    input:
        flow.inputs,
    output:
        flow.path("evaluate/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
