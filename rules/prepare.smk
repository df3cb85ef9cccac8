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
    """Make the windows of calibration, evaluation or distillation."""
    input:
        flow.inputs,
    output:
        flow.path("tokens/{split}/{key}.done"),
    threads: flow.threads
    resources:
        **flow.resources,
    shell:
        flow.command


ruleorder: tokenize_streamed > tokenize


rule tokenize_streamed:
    """The same from a hub data set. It runs here, since compute nodes may have no network."""
    input:
        flow.inputs,
    output:
        flow.path("tokens/{split}/{key}.done"),
    wildcard_constraints:
        key=flow.streaming_keys,
    localrule: True
    shell:
        flow.command_for("tokenize")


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
