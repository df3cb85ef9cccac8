"""What Snakemake's Slurm plugin lacks. pyproject.toml bounds its versions."""

import shlex
import time
from typing import Any

# A job that Slurm requeues or suspends has another state by then.
SECONDS_PREEMPTED = 30


def mend_plugin() -> None:
    import snakemake_executor_plugin_slurm as plugin

    query, since = plugin.query_job_status, dict[str, float]()

    async def query_failing_the_cancelled(*arguments: Any) -> Any:
        """Under PreemptMode=CANCEL a job stays PREEMPTED, for which the plugin waits for ever."""
        states, seconds = await query(*arguments)
        for job, state in (states or {}).items():
            if state != "PREEMPTED":
                since.pop(job, None)
            elif time.monotonic() - since.setdefault(job, time.monotonic()) >= SECONDS_PREEMPTED:
                states[job] = "FAILED"
        return states, seconds

    plugin.query_job_status = query_failing_the_cancelled
    checked = plugin.set_gres_string

    def with_hyphens(job: Any) -> str:
        """The plugin refuses a type such as a100-sxm4-80gb, in `gres` and in `gpu_model` alike."""
        gres, model = job.resources.get("gres"), job.resources.get("gpu_model")
        if gres and "-" in gres:
            return f" --gres={shlex.quote(gres)}"
        if model and "-" in model:
            return f" --gpus={shlex.quote(model)}:{job.resources.get('gpu', 1)}"
        return checked(job)

    plugin.set_gres_string = with_hyphens
