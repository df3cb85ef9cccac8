rule rewrite:
    """Write an equivalent model with padded widths, and prove it."""
    input:
        tokens=flow.reads("tokens"),
        after=flow.waits_for,
    output:
        flow.path("rewrite/weights/{key}.done"),
    log:
        flow.log("rewrite-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("rewrite")


rule rewritten:
    """Add the source's other files. All that quantizes takes this model."""
    input:
        rewrite=flow.reads("rewrite"),
        after=flow.waits_for,
    output:
        flow.path("rewrite/result/{key}.done"),
    log:
        flow.log("rewritten-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("rewritten")


rule recheck:
    """Check the plan against the rewritten model."""
    input:
        match=flow.reads("match"),
        after=flow.waits_for,
    output:
        flow.path("rewrite/check/{key}.done"),
    log:
        flow.log("recheck-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("recheck")


rule original_gguf:
    """Convert the user's own model, for the baselines."""
    input:
        after=flow.waits_for,
    output:
        flow.path("rewrite/original/{key}.done"),
    log:
        flow.log("original_gguf-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("original_gguf")
