rule hessian:
    """Take the statistics of a layer's inputs."""
    input:
        activations=flow.reads("activations"),
        earlier=flow.reads("earlier"),
        fisher=flow.reads("fisher"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/hessian{phase}/{key}.done"),
    log:
        flow.log("hessian{phase}-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("hessian")


rule gptq:
    """Find a layer's initial codes and scales."""
    input:
        hessian=flow.reads("hessian"),
        fisher=flow.reads("fisher"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/gptq{phase}/{key}.done"),
    log:
        flow.log("gptq{phase}-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("gptq")


rule gumbel:
    """Train a layer's codes, scales and norm weights."""
    input:
        hessian=flow.reads("hessian"),
        gptq=flow.reads("gptq"),
        tables=flow.reads("tables"),
        activations=flow.reads("activations"),
        earlier=flow.reads("earlier"),
        fisher=flow.reads("fisher"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/gumbel{phase}/{key}.done"),
    log:
        flow.log("gumbel{phase}-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("gumbel")


rule pack:
    """Pack a layer at its true bit width."""
    input:
        linears=flow.reads("linears"),
        shards=flow.reads("shards"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/pack/{key}.done"),
    log:
        flow.log("pack-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("pack")


rule propagate:
    """Store a later layer's inputs, from those of the layer before it."""
    input:
        activations=flow.reads("activations"),
        pack=flow.reads("pack"),
        after=flow.waits_for,
    output:
        temp(directory(flow.path("activations/{next_layer}-{key}"))),
    log:
        flow.log("propagate-{next_layer}-{key}"),
    wildcard_constraints:
        next_layer=r"(?!000)\d+",
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("propagate")
