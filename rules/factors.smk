rule factorize:
    """Find a layer's initial binary factors."""
    input:
        activations=flow.reads("activations"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/factorize/{key}.done"),
    log:
        flow.log("factorize-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("factorize")


rule factor_train:
    """Train a layer's binary factors."""
    input:
        factorize=flow.reads("factorize"),
        activations=flow.reads("activations"),
        fisher=flow.reads("fisher"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/factor_train/{key}.done"),
    log:
        flow.log("factor_train-{layer}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("factor_train")
