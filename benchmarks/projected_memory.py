"""Show the peaks of a finished local run beside those that `plan` gives: projected_memory.py OUTPUT

Exits 1 if a stage's projection is more than 30% off.
"""

import sys
from pathlib import Path

from gsqflow import display
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.store.output import look_at


def main(output: str) -> int:
    work = look_at(Path(output))
    estimates, usages, ratios = Estimates(work.plan), work.usages(), []
    table = display.table("stage", "measured", "projected", "ratio")
    for stage in dict.fromkeys(job.stage for job in work.plan.jobs.values() if job in usages):
        jobs = [job for job in usages if job.stage == stage]
        if measured := max(usages[job].peak_gpu_memory for job in jobs):
            projected = max(map(estimates.gpu_memory_bytes, jobs))
        else:
            measured = max(usages[job].peak_memory for job in jobs)
            projected = max(map(estimates.host_memory_bytes, jobs))
        ratios.append(projected / measured)
        table.add_row(stage, display.size(measured), display.size(projected), f"{ratios[-1]:.2f}")
    display.console().print(table)
    return int(any(abs(ratio - 1) > 0.3 for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
