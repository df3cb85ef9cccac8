rule probe:
    """Measure what each width would cost each group of a layer's linears."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/probe/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule allocate:
    """Choose the bits of each group within `target_bits`."""
    input:
        flow.inputs,
    output:
        flow.path("allocate/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
