rule teacher:
    """Store the original model's outputs."""
    input:
        tokens=flow.reads("tokens"),
        after=flow.waits_for,
    output:
        flow.path("teacher/{key}.done"),
    log:
        flow.log("teacher-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("teacher")


rule distill:
    """Train the whole quantized model against the original."""
    input:
        packs=flow.reads("packs"),
        tables=flow.reads("tables"),
        tokens=flow.reads("tokens"),
        teacher=flow.reads("teacher"),
        after=flow.waits_for,
    output:
        flow.path("distill/{key}.done"),
    log:
        flow.log("distill-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("distill")
