rule begin:
    """Mark this attempt. Every job that has to run comes after the mark."""
    output:
        touch(flow.path(".work/attempts/{attempt}")),
    localrule: True


rule preflight:
    """Check that the model can be quantized block by block."""
    input:
        match=flow.reads("match"),
        after=flow.waits_for,
    output:
        flow.path("preflight/{key}.done"),
    log:
        flow.log("preflight-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("preflight")


rule converse:
    """Have the model write conversations."""
    input:
        after=flow.waits_for,
    output:
        flow.path("conversations/{split}/{key}.done"),
    log:
        flow.log("converse-{split}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("converse")


rule tokenize:
    """Make the windows of calibration, evaluation or distillation."""
    input:
        calibration=flow.reads("calibration"),
        evaluation=flow.reads("evaluation"),
        texts=flow.reads("texts"),
        conversations=flow.reads("conversations"),
        examples=flow.reads("examples"),
        after=flow.waits_for,
    output:
        flow.path("tokens/{split}/{key}.done"),
    log:
        flow.log("tokenize-{split}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("tokenize")


ruleorder: tokenize_streamed > tokenize


rule tokenize_streamed:
    """The same from a hub data set. It runs here, since compute nodes may have no network."""
    input:
        calibration=flow.reads("calibration"),
        evaluation=flow.reads("evaluation"),
        texts=flow.reads("texts"),
        conversations=flow.reads("conversations"),
        examples=flow.reads("examples"),
        after=flow.waits_for,
    output:
        flow.path("tokens/{split}/{key}.done"),
    log:
        flow.log("tokenize_streamed-{split}-{key}"),
    wildcard_constraints:
        key=flow.streaming_keys,
    localrule: True
    params:
        own_log=flow.own_log,
    shell:
        flow.command("tokenize")


rule capture:
    """Store the first layer's inputs."""
    input:
        tokens=flow.reads("tokens"),
        tables=flow.reads("tables"),
        after=flow.waits_for,
    output:
        temp(directory(flow.path("activations/000-{key}"))),
    log:
        flow.log("capture-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("capture")


rule fisher:
    """Weigh the calibration tokens by what they do to the whole model."""
    input:
        tokens=flow.reads("tokens"),
        after=flow.waits_for,
    output:
        flow.path("fisher/{key}.done"),
    log:
        flow.log("fisher-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("fisher")
