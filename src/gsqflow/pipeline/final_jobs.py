"""The jobs that follow from the packed layers: distillation, the export, and its scores."""

from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from gsqflow.evaluation.tasks import ANSWERS_TASK, ORIGINAL, SUBJECTS
from gsqflow.formats.widths import nominal_bits
from gsqflow.pipeline.choice import LayerChoice
from gsqflow.pipeline.job import Job, layer_job_name, make_job
from gsqflow.pipeline.spec import Spec
from gsqflow.text.sources import text_name


@dataclass(frozen=True)
class FinalJobs:
    spec: Spec
    choices: dict[int, LayerChoice]
    packs: dict[str, Job]  # by layer
    evaluation: Job  # the windows
    allocate: Job | None

    def all(self, distillation_tokens: Job) -> list[Job]:
        """Return the jobs in order. `lessons` makes the windows to distill on."""
        config = self.spec.config
        distilling = self._distillation(distillation_tokens) if config.distill.steps else []
        reads = self.packs | ({"distill": distilling[-1]} if distilling else {})
        export = make_job("export", "export", self._formats(), reads=reads, after=self._bits)
        # The text's name is a setting here, because metrics.json states it.
        settings: dict[str, Any] = {"text": text_name(config.eval)}
        settings |= {"prompts": config.eval.prompts} if config.eval.prompts else {}
        reads = {"export": export, "tokens": self.evaluation}
        evaluate = make_job("evaluate", "evaluate", settings, reads=reads)
        tasks = [self._task(t, who, export, evaluate) for t in self.spec.tasks for who in SUBJECTS]
        return [*self._scores(), *distilling, export, evaluate, *tasks]

    @property
    def _bits(self) -> tuple[Job, ...]:
        return (self.allocate,) if self.allocate else ()

    def _formats(self) -> dict[str, Any]:
        config = self.spec.config
        settings: dict[str, Any] = {
            "formats": config.export,
            "extras": self.spec.model.extras_digest,
        }
        settings |= config.model_dump(include={"trust_remote_code"}, exclude_defaults=True)
        if "gguf" in config.export:
            settings["gguf"] = {"avoid": sorted(config.gguf.avoid), "name": Path(config.model).name}
        return settings

    def _scores(self) -> list[Job]:
        """The last layer needs none, since `evaluate` follows."""
        every, packs, jobs = self.spec.config.eval.every, list(self.packs.items()), []
        for count in range(every, len(packs), every) if every else ():
            layer, reads = (
                int(packs[count - 1][0]),
                dict(packs[:count]) | {"tokens": self.evaluation},
            )
            name = layer_job_name(layer, "score")
            jobs.append(make_job(name, "score", {}, layer=layer, reads=reads, after=self._bits))
        return jobs

    def _distillation(self, distillation_tokens: Job) -> list[Job]:
        config, reads, jobs = self.spec.config, {"tokens": distillation_tokens}, []
        distill = config.distill
        if distill.teacher == "cached" and distill.losses.needs_teacher:
            settings = {"all_layers": bool(distill.losses.hidden)}
            jobs.append(make_job("teacher", "teacher", settings, reads=reads))
            reads = reads | {"teacher": jobs[0]}
        schemes = [s for c in self.choices.values() for s in (*c.linears.values(), c.experts) if s]
        keyed = distill.keyed(config.target_bits or mean(nominal_bits(s.bits) for s in schemes))
        if distill.train == "codes":
            keyed |= config.gumbel.model_dump(mode="json", include={"kappa", "tau"})
        return [
            *jobs,
            make_job("distill", "distill", keyed, reads=self.packs | reads, after=self._bits),
        ]

    def _task(self, task: str, subject: str, export: Job, evaluate: Job) -> Job:
        """The original's key holds nothing of the quantization, so it is scored once."""
        spec, own, is_original = self.spec, self.spec.config.eval, subject == ORIGINAL
        server = own.base_server if is_original else own.server
        keys = {"limit", "answer_tokens", "chat"} if task == ANSWERS_TASK else {"limit", "few_shot"}
        settings = own.model_dump(include=keys) | {
            "task": task,
            "subject": subject,
            "files": list(map(spec.digest_of_file, spec.tasks[task])),
            "model": [spec.model.digest, spec.model.extras_digest],
            "server": server and server.model_dump(),
        }
        reads = {} if is_original else {"export": export}
        # It fails if its server isn't up or the model doesn't fit, so all else comes first.
        return make_job(f"tasks/{subject}/{task}", "task", settings, reads=reads, after=(evaluate,))
