rule train_data:
    """Make the windows or the examples to train on, and set some aside."""
    input:
        after=flow.waits_for,
    output:
        flow.path("train/data/{key}.done"),
    log:
        flow.log("train_data-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("train_data")


ruleorder: train_data_streamed > train_data


rule train_data_streamed:
    """The same from a hub data set. It runs here, since compute nodes may have no network."""
    input:
        after=flow.waits_for,
    output:
        flow.path("train/data/{key}.done"),
    log:
        flow.log("train_data_streamed-{key}"),
    wildcard_constraints:
        key=flow.streaming_keys,
    localrule: True
    params:
        own_log=flow.own_log,
    shell:
        flow.command("train_data")


rule train:
    """Train all weights. A curriculum has a job for each stage."""
    input:
        data=flow.reads("data"),
        earlier=flow.reads("earlier"),
        after=flow.waits_for,
    output:
        flow.path("train/stage-{stage}/{key}.done"),
    log:
        flow.log("train-{stage}-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("train")


rule trained:
    """Publish the last stage's model, which all later jobs take as the original."""
    input:
        train=flow.reads("train"),
        after=flow.waits_for,
    output:
        flow.path("train/result/{key}.done"),
    log:
        flow.log("trained-{key}"),
    threads: flow.threads
    resources:
        **flow.resources,
    params:
        own_log=flow.own_log,
    shell:
        flow.command("trained")
