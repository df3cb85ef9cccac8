rule hessian:
    """Take the statistics of a layer's inputs."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/hessian{phase}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule gptq:
    """Find a layer's starting codes and scales."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/gptq{phase}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule gumbel:
    """Train a layer's codes, scales and norm weights."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/gumbel{phase}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule pack:
    """Pack a layer at its true bit width."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/pack/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule propagate:
    """Store a later layer's inputs, from those of the layer before it."""
    input:
        flow.inputs,
    output:
        temp(directory(flow.path("activations/{next_layer}-{key}"))),
    wildcard_constraints:
        next_layer=r"(?!000)\d+",
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
