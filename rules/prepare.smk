rule begin:
    """Mark this attempt. Every job that has to run waits for the mark."""
    output:
        touch(flow.path(".work/attempts/{attempt}")),
    localrule: True


rule preflight:
    """Check that the model can be quantized block by block."""
    input:
        flow.inputs,
    output:
        flow.path("preflight/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule tokenize:
    """Make the calibration or the evaluation windows."""
    input:
        flow.inputs,
    output:
        flow.path("tokens/{split}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


rule capture:
    """Store the first layer's inputs."""
    input:
        flow.inputs,
    output:
        temp(directory(flow.path("activations/000-{key}"))),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command
