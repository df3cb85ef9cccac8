rule probe:
    """Measure what each width would cost each group of a layer's linears."""
    input:
        tokens=flow.reads("tokens"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/probe/{key}.done"),
    log:
        flow.log("probe-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("probe")


rule allocate:
    """Choose the bits of each group within `target_bits`."""
    input:
        probes=flow.reads("probes"),
        after=flow.waits_for,
    output:
        flow.path("allocate/{key}.done"),
    log:
        flow.log("allocate-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("allocate")
