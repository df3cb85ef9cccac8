rule compare:
    """Check on held-out text that a refined file is better than it was."""
    input:
        packs=flow.reads("packs"),
        tables=flow.reads("tables"),
        distill=flow.reads("distill"),
        tokens=flow.reads("tokens"),
        after=flow.waits_for,
    output:
        flow.path("compare/{key}.done"),
    log:
        flow.log("compare-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("compare")


rule export:
    """Assemble the exports."""
    input:
        packs=flow.reads("packs"),
        tables=flow.reads("tables"),
        distill=flow.reads("distill"),
        compare=flow.reads("compare"),
        convert=flow.reads("convert"),
        match=flow.reads("match"),
        after=flow.waits_for,
    output:
        flow.path("export/{key}.done"),
    log:
        flow.log("export-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("export")


rule evaluate:
    """Score the exported files against the original model."""
    input:
        export=flow.reads("export"),
        tokens=flow.reads("tokens"),
        texts=flow.reads("texts"),
        training=flow.reads("training"),
        after=flow.waits_for,
    output:
        flow.path("evaluate/{key}.done"),
    log:
        flow.log("evaluate-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("evaluate")


rule score:
    """Score the layers that are done, as soon as they are."""
    input:
        packs=flow.reads("packs"),
        tables=flow.reads("tables"),
        tokens=flow.reads("tokens"),
        after=flow.waits_for,
    output:
        flow.path("layers/{layer}/score/{key}.done"),
    log:
        flow.log("score-{layer}-{key}"),
    priority: 1
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("score")


rule task:
    """Score the export or the original on a benchmark."""
    input:
        export=flow.reads("export"),
        examples=flow.reads("examples"),
        after=flow.waits_for,
    output:
        flow.path("tasks/{subject}/{task}/{key}.done"),
    log:
        flow.log("task-{subject}-{task}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("task")
