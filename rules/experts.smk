rule route:
    """Store what a layer hands to its routed experts."""
    input:
        activations=flow.reads("activations"),
        gumbel=flow.reads("gumbel"),
        after=flow.waits_for,
    output:
        temp(directory(flow.path("activations/{layer}-routed-{key}"))),
    log:
        flow.log("route-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("route")


rule expert_gptq:
    """Take the Hessians of a shard of experts, and find its initial codes and scales."""
    input:
        routed=flow.reads("routed"),
        gumbel=flow.reads("gumbel"),
        fisher=flow.reads("fisher"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/expert_gptq-{shard}/{key}.done"),
    log:
        flow.log("expert_gptq-{layer}-{shard}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("expert_gptq")


rule expert_gumbel:
    """Train a shard of experts."""
    input:
        gptq=flow.reads("gptq"),
        routed=flow.reads("routed"),
        gumbel=flow.reads("gumbel"),
        fisher=flow.reads("fisher"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/expert_gumbel-{shard}/{key}.done"),
    log:
        flow.log("expert_gumbel-{layer}-{shard}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("expert_gumbel")
