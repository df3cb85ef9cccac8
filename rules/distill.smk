rule teacher:
    """Store the original model's outputs."""
    input:
        flow.inputs,
    output:
        flow.path("teacher/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule distill:
    """Train the whole quantized model against the original."""
    input:
        flow.inputs,
    output:
        flow.path("distill/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
