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
        fisher=flow.reads("fisher"),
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
