"""The jobs that follow from the packed layers: distillation, the export, and its scores."""

from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from gsqflow.config.evaluation import CALIBRATION
from gsqflow.config.schema import split_of
from gsqflow.config.text import TRAIN_EXAMPLES
from gsqflow.evaluation.tasks import ANSWERS_TASK, ORIGINAL, SUBJECTS
from gsqflow.files import digest_of
from gsqflow.formats.widths import nominal_bits
from gsqflow.planning.graph.baseline import BASELINE, IMATRIX, LEAST_IMPORTANCE_WINDOWS
from gsqflow.planning.graph.distill import DISTILL, TEACHER
from gsqflow.planning.graph.finish import COMPARE, EVALUATE, EXPORT, SCORE, TASK
from gsqflow.planning.graph.first_jobs import calibration_of, refined_file
from gsqflow.planning.graph.job import Job, make_job, numbered
from gsqflow.planning.graph.stage import KeyedValues, Stage
from gsqflow.planning.resolve.choice import LayerChoice
from gsqflow.planning.resolve.gguf_plan import gguf_settings
from gsqflow.planning.resolve.spec import Spec
from gsqflow.text.sources import text_name


@dataclass(frozen=True)
class FinalJobs:
    spec: Spec
    choices: dict[int, LayerChoice]
    packs: dict[int, Job]  # by layer
    tables: dict[str, Job]  # by name
    tokens: dict[str, Job]  # by split
    allocate: Job | None
    base: dict[str, Job]  # those that get the converter's file, by stage
    examples: Job | None  # the one that makes those of `train`

    def all(self) -> list[Job]:
        """Return the jobs in order."""
        config = self.spec.config
        distilling = self._distillation() if config.distill.steps else []
        refined = config.init_gguf and config.defaults.refines_whole_file
        distilled = {job.stage: job for job in distilling[-1:]}
        held_out = {"tokens": self.tokens["calibration"]} | distilled
        comparing = [self._on_packs(COMPARE, {}, self.packs, held_out)] if refined else []
        verdicts = distilled | {job.stage: job for job in comparing}
        export = self._on_packs(EXPORT, self._formats(), self.packs, verdicts | self.base)
        # The text's name is a setting here, because metrics.json states it.
        settings: KeyedValues = {"text": text_name(config.eval)}
        settings |= {"prompts": config.eval.prompts} if config.eval.prompts else {}
        settings |= {} if config.eval.samples else {"samples": False}
        settings |= {"replies": config.eval.replies} if config.eval.replies else {}
        texts = self._further_texts()
        settings |= {"texts": list(texts)} if texts else {}
        reads = {"export": export, "tokens": self.tokens["evaluation"]}
        reads |= {f"texts/{name}": job for name, job in texts.items()}
        inherited = {"calibration": calibration_of(self.tokens)}
        evaluate = make_job(EVALUATE, settings, reads=reads, inherited=inherited)
        tasks = [self._task(t, who, export, evaluate) for t in self.spec.tasks for who in SUBJECTS]
        tasks += [self._examples(who, export, evaluate) for who in SUBJECTS if self.examples]
        jobs = [*self._scores(), *distilling, *comparing, export, evaluate, *tasks]
        return [*jobs, *self._baseline(export, evaluate)] if config.baseline else jobs

    def _further_texts(self) -> dict[str, Job]:
        """Return the named texts' windows, and calibration's if others are to be held to those."""
        config = self.spec.config
        texts = {name: self.tokens[split_of(name)] for name in config.eval.texts}
        differs = config.defaults.aligns_conversations and config.eval.parts != config.data.parts
        return texts | ({CALIBRATION: self.tokens["calibration"]} if texts or differs else {})

    def _on_packs(
        self, stage: Stage, settings: KeyedValues, packs: dict[int, Job], reads: dict[str, Job]
    ) -> Job:
        inherited: KeyedValues = {"layers": [pack.inherited["stored"] for pack in packs.values()]}
        if "calibration" in stage.settings.model_fields:
            inherited["calibration"] = calibration_of(self.tokens)
        tables = {f"tables/{name}": job for name, job in self.tables.items()}
        reads, lineage = numbered("packs", packs) | tables | reads, None
        after: tuple[Job, ...] = (self.allocate,) if self.allocate else ()
        if not packs:  # through which a key otherwise knows of the model and of a file to refine
            sources = self.spec.model.digest, refined_file(self.spec)
            lineage = digest_of(*sources, *(job.key for job in reads.values()))
            after += (self.tokens["evaluation"],)
        layer = max(packs) if stage.per_layer else None
        return make_job(
            stage,
            settings,
            layer=layer,
            reads=reads,
            after=after,
            inherited=inherited,
            lineage=lineage,
        )

    def _formats(self) -> dict[str, Any]:
        config = self.spec.config
        settings: dict[str, Any] = {
            "formats": config.export,
            "extras": self.spec.model.extras_digest,
        }
        settings |= config.model_dump(include={"trust_remote_code"}, exclude_defaults=True)
        if "gguf" in config.export:
            settings["gguf"] = gguf_settings(config, self.spec.model.shape)
        return settings | ({"target_size": config.target_bytes} if config.target_size else {})

    def _scores(self) -> list[Job]:
        """The last layer needs none, since `evaluate` follows."""
        every, packs = self.spec.config.eval.every, list(self.packs.items())
        counts = range(every, len(packs), every) if every else ()
        reads = {"tokens": self.tokens["evaluation"]}
        return [self._on_packs(SCORE, {}, dict(packs[:count]), reads) for count in counts]

    def _distillation(self) -> list[Job]:
        config, distill, jobs = self.spec.config, self.spec.config.distill, []
        reads = {"tokens": self.tokens.get("distillation", self.tokens["calibration"])}
        if distill.teacher == "cached" and distill.losses.needs_teacher:
            jobs.append(make_job(TEACHER, {"all_layers": bool(distill.losses.hidden)}, reads=reads))
            reads = reads | {"teacher": jobs[0]}
        schemes = [s for c in self.choices.values() for s in (*c.linears.values(), c.experts) if s]
        # A target size chooses its types later. Until then they count as 3 bits: the lower rate.
        bits = config.target_bits or mean(nominal_bits(scheme.bits) for scheme in schemes)
        settings = distill.keyed(bits, config.defaults, config.quant)
        if config.distill_held_out:
            settings["own_held_out"] = config.distill_held_out
        if distill.train == "codes" and not settings.get("offsets"):
            settings |= config.gumbel.model_dump(mode="json", include={"kappa", "tau"})
        return [*jobs, self._on_packs(DISTILL, settings, self.packs, reads)]

    def _baseline(self, export: Job, evaluate: Job) -> list[Job]:
        """They wait for our own scores, which a failure of another tool must not hold up."""
        config = self.spec.config
        original = {"name": Path(config.model).name, "extras": self.spec.model.extras_digest}
        most = max(LEAST_IMPORTANCE_WINDOWS, config.hessian.sequences)
        imatrix = make_job(
            IMATRIX,
            original | {"sequences": min(most, config.data.sequences)},
            reads={"tokens": self.tokens["calibration"]} | self.base,
            after=(evaluate,),
        )
        reads = {"imatrix": imatrix, "export": export, "tokens": self.tokens["evaluation"]}
        return [imatrix, make_job(BASELINE, original, reads=reads | self.base, after=(evaluate,))]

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
        return make_job(
            TASK, settings, name=f"tasks/{subject}/{task}", reads=reads, after=(evaluate,)
        )

    def _examples(self, subject: str, export: Job, evaluate: Job) -> Job:
        """The task of answering the examples that training never saw."""
        assert self.examples
        most = self.examples.settings["test"]
        settings = {
            "task": TRAIN_EXAMPLES,
            "subject": subject,
            "files": [],
            "model": [self.spec.model.digest],
            "server": None,
            "limit": min(self.spec.config.eval.limit or most, most),
            "answer_tokens": self.examples.settings["length"],
        }
        reads = {"examples": self.examples} | ({} if subject == ORIGINAL else {"export": export})
        name = f"tasks/{subject}/{TRAIN_EXAMPLES}"
        return make_job(TASK, settings, name=name, reads=reads, after=(evaluate,))
