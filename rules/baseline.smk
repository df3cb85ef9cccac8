rule imatrix:
    """Measure llama.cpp's importance matrix on the calibration windows."""
    input:
        tokens=flow.reads("tokens"),
        convert=flow.reads("convert"),
        match=flow.reads("match"),
        after=flow.waits_for,
    output:
        flow.path("imatrix/{key}.done"),
    log:
        flow.log("imatrix-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("imatrix")


rule baseline:
    """Make and score llama-quantize's files of the nearest sizes."""
    input:
        imatrix=flow.reads("imatrix"),
        export=flow.reads("export"),
        tokens=flow.reads("tokens"),
        convert=flow.reads("convert"),
        match=flow.reads("match"),
        after=flow.waits_for,
    output:
        flow.path("baseline/{key}.done"),
    log:
        flow.log("baseline-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("baseline")


rule baseline_file:
    """Score a GGUF file that the user has named."""
    input:
        tokens=flow.reads("tokens"),
        texts=flow.reads("texts"),
        convert=flow.reads("convert"),
        match=flow.reads("match"),
        after=flow.waits_for,
    output:
        flow.path("baseline_files/{name}/{key}.done"),
    log:
        flow.log("baseline_file-{name}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("baseline_file")
