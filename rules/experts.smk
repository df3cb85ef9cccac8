rule route:
    """Store what a layer hands to its routed experts."""
    input:
        flow.inputs,
    output:
        temp(directory(flow.path("activations/{layer}-routed-{key}"))),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule expert_gptq:
    """Take the Hessians of a shard of experts, and find its starting codes and scales."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/expert_gptq-{shard}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule expert_gumbel:
    """Train a shard of experts."""
    input:
        flow.inputs,
    output:
        flow.path("layers/{layer}/expert_gumbel-{shard}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
