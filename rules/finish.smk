rule export:
    """Assemble the exports."""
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


rule score:
    """Score the layers that are done, as soon as they are."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/score/{key}.done"),
    priority: 1
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule task:
    """Score the export or the original on a benchmark."""
    input:
        flow.inputs,
    output:
        flow.path("tasks/{subject}/{task}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
