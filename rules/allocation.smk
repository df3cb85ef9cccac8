rule measure:
    """Estimate what each type or width would cost each matrix."""
    input:
        tokens=flow.reads("tokens"),
        fisher=flow.reads("fisher"),
        after=flow.waits_for,
    output:
        flow.path("measure/{key}.done"),
    log:
        flow.log("measure-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("measure")


rule allocate:
    """Choose bits or types, within `target_bits` or `target_size`."""
    input:
        measure=flow.reads("measure"),
        convert=flow.reads("convert"),
        match=flow.reads("match"),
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
