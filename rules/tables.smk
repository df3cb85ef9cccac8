rule head_hessian:
    """Take the statistics of the head's inputs."""
    input:
        tokens=flow.reads("tokens"),
        measure=flow.reads("measure"),
        after=flow.waits_for,
    output:
        flow.path("head_hessian/{key}.done"),
    log:
        flow.log("head_hessian-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("head_hessian")


rule embedding:
    """Quantize an embedding that isn't tied to the head."""
    input:
        after=flow.waits_for,
    output:
        flow.path("embedding/{key}.done"),
    log:
        flow.log("embedding-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("embedding")


rule per_layer_embedding:
    """Quantize Gemma 4's embedding by layer."""
    input:
        after=flow.waits_for,
    output:
        flow.path("per_layer_embedding/{key}.done"),
    log:
        flow.log("per_layer_embedding-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("per_layer_embedding")


rule head:
    """Quantize the head."""
    input:
        hessian=flow.reads("hessian"),
        after=flow.waits_for,
    output:
        flow.path("head/{key}.done"),
    log:
        flow.log("head-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("head")
