rule result_file:
    """Let a real file, such as packed.safetensors or metrics.json, be a target or an input.

    Its stage's job makes it. It is declared as the log of a rule without a command, which is the
    one kind of product that Snakemake never deletes.
    """
    input:
        result=flow.file_inputs,
    log:
        flow.path("{file}"),
    wildcard_constraints:
        file=flow.file_pattern,
    localrule: True


rule html_report:
    """Write report.html and the model card for a rule that reads them. A run ends with this too."""
    input:
        results=flow.report_inputs,
    output:
        flow.path("report.html"),
    log:
        flow.log("html_report"),
    localrule: True
    shell:
        flow.report_command
