rule convert:
    """Run llama.cpp's converter on the original model."""
    input:
        after=flow.waits_for,
    output:
        flow.path("convert/{key}.done"),
    log:
        flow.log("convert-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("convert")


rule match:
    """Find the model's weights in the converter's file."""
    input:
        convert=flow.reads("convert"),
        after=flow.waits_for,
    output:
        flow.path("match/{key}.done"),
    log:
        flow.log("match-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("match")


rule trim:
    """Keep of the converter's file only what the model itself doesn't hold."""
    input:
        convert=flow.reads("convert"),
        match=flow.reads("match"),
        after=flow.waits_for,
    output:
        flow.path("trim/{key}.done"),
    log:
        flow.log("trim-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("trim")
