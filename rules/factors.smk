rule factorize:
    """Find a layer's starting binary factors."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/factorize/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule factor_train:
    """Train a layer's binary factors."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/factor_train/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
