"""What a stage script is given besides its settings: its inputs, and a folder for its result."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from gsqflow.activations.shares import Shares
from gsqflow.config import allocation_file
from gsqflow.config.recipe import Gptq, Quant
from gsqflow.config.schema import Chosen
from gsqflow.export.declarations import EXPORTS, GGUF, GGUF_EXTRAS, Export, exports_of
from gsqflow.export.exporters import exporter_of
from gsqflow.export.gguf_extras import read_with_extras
from gsqflow.export.gguf_file import GgufOptions
from gsqflow.export.packed import PackedLayer, PackedParts, PackedTable
from gsqflow.export.rehearsal import rehearse
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.table import MXFP4
from gsqflow.gguf.checkpoint import GgufCheckpoint, check_same_model
from gsqflow.gguf.matching import find_places
from gsqflow.gguf.places import Places
from gsqflow.gguf.repair import repaired
from gsqflow.gguf.trimmed import filled
from gsqflow.gguf.writer import unquantized_file
from gsqflow.methods.init_gguf import InitGguf
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.models.column_scales import ColumnScales
from gsqflow.models.rewrite.checkpoint import RewrittenCheckpoint
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.models.sources.lora import merge_adapter
from gsqflow.models.sources.tokenizer import load_tokenizer
from gsqflow.planning.graph.base_file import ORIGINAL_GGUF, TRIM
from gsqflow.planning.graph.finish import EXPORT
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.preflight import RECHECK
from gsqflow.planning.graph.result_files import (
    BASE_GGUF,
    PLACES,
    REWRITTEN_MODEL,
    TRAINED_MODEL,
    TRIMMED_GGUF,
    columns_file,
    distilled_folder,
    outputs_file,
    shares_file,
)
from gsqflow.planning.graph.rewrite import IS_PROVED, REWRITTEN
from gsqflow.planning.graph.settings import SchemeSettings
from gsqflow.planning.graph.train import TRAINED
from gsqflow.planning.resolve.spec import Spec
from gsqflow.stage_io.base_check import check_base
from gsqflow.stage_io.gguf_check import check_base_file, check_own_file
from gsqflow.stage_io.inputs import Input
from gsqflow.stage_io.refined_check import check_same_fine_tune
from gsqflow.stage_io.scale_check import check_scales
from gsqflow.stage_io.structure import check_structure
from gsqflow.stage_io.user_files import UserFiles
from gsqflow.store.layout import Layout
from gsqflow.store.records import Record
from gsqflow.store.results import Results
from gsqflow.tensor_files import save_tensors
from gsqflow.training.runtime import Runtime

Metrics = dict[str, Any]


class JobIO:
    """A job's files. The config stays private, so no stage can use a setting that its key lacks."""

    def __init__(self, spec: Spec, job: Job, layout: Layout, runtime: Runtime) -> None:
        self._config, self._job, self.results = spec.config, job, Results(layout)
        self.sources = UserFiles(spec, self._trained_folder(), self._rewritten_folder())
        self.folder = layout.scratch(job)
        self.runtime, self.device, self.report = runtime, runtime.device, runtime.supervisor.report
        self.inputs = {role: Input(up, self.results, self.device) for role, up in job.reads.items()}
        self._models: list[BlockModel] = []

    def _trained_folder(self) -> Path | None:
        """Return the trained model's folder. Only its first reader checks it, which is slow."""
        if not (job := next((j for j in self._job.after if j.declaration is TRAINED), None)):
            return None
        is_first = self._job.upstream == (job,)
        return self.results.require(job, verify=is_first)[0] / TRAINED_MODEL

    def _rewritten_folder(self) -> Path | None:
        """Return the rewritten model's folder, if the job works on one. `recheck` checks it."""
        if not (job := next((j for j in self._job.after if j.declaration is REWRITTEN), None)):
            return None
        folder, record = self.results.require(job, verify=self._job.declaration is RECHECK)
        return folder / REWRITTEN_MODEL if record.metrics[IS_PROVED] else None

    @property
    def keeps_hessians(self) -> bool:
        """Whether statistics that no job reads are to be written. No weight depends on it."""
        job = self._job
        is_asked_for = self.results.layout.replaced(job.name, job.key).exists()  # by a rerun
        return self._config.keep_intermediates or is_asked_for

    @property
    def propagates_packs(self) -> bool:
        """Whether a layer's inputs are the outputs of the quantized layer before it."""
        return self._config.schedule == "sequential"

    def several(self, role: str) -> list[Input]:
        return [result for name, result in self.inputs.items() if name.startswith(f"{role}/")]

    def weights(self, role: str) -> QuantizedBlock[Any]:
        """Return the weights of a result: none, if the job reads no such one."""
        return self.inputs[role].weights() if role in self.inputs else QuantizedBlock({}, {})

    def shares(self, layer: int | None = None) -> Shares:
        """Return the tokens' shares in a layer, by default the job's: none, if it reads none."""
        layer = self._job.layer if layer is None else layer
        assert layer is not None
        return self.inputs["fisher"].load(shares_file(layer)) if "fisher" in self.inputs else {}

    def output_costs(self, layer: int) -> dict[str, Tensor]:
        """Return those of the linears in a layer that have any: none, if the job reads none."""
        return self.inputs["fisher"].load(outputs_file(layer)) if "fisher" in self.inputs else {}

    def column_scales(self, block: Block, linears: Collection[str], gptq: Gptq) -> ColumnScales:
        """Return those under which a job quantizes these linears. A refined file has its own."""
        if not gptq.column_scales:
            return self.init_gguf.column_scales(block, linears)
        return ColumnScales.among(self.inputs["fisher"].load(columns_file(block.layer)), linears)

    @cached_property
    def allocation(self) -> Chosen:
        """What a target chose, if the job waits for that."""
        if not (job := self._job.allocation):
            return Chosen()
        return allocation_file.read_allocation(self.results.require(job)[0] / allocation_file.NAME)

    @property
    def is_idle(self) -> bool:
        """Whether the job is for experts that a size has left in the source's own type."""
        job = self._job
        if job.layer is None or not job.declaration.on_experts:
            return False
        return MXFP4 in self.allocation.types.get(job.layer, {}).values()

    def model(self, folder: Path | None = None, checkpoint: Checkpoint | None = None) -> BlockModel:
        """Open the model to quantize, or the one in `folder`, or either with other weights."""
        trust = self.sources.trust_remote_code
        if self.sources.is_rewritten and not folder and not checkpoint:
            checkpoint = RewrittenCheckpoint(self.sources.model, self.original_model())
        model = BlockModel(folder or self.sources.model, self.device, trust, checkpoint)
        self._models.append(model)
        if self.sources.merges_adapter and not folder and not checkpoint:
            merge_adapter(model)
        return model

    def original_model(self) -> BlockModel:
        """Open the user's own model, where `model` may open its rewritten equivalent."""
        model = self.model(self.sources.original_model)
        if self._config.adapter == "merge":
            merge_adapter(model)
        return model

    def packed_parts(self, layers: Sequence[SchemeSettings]) -> PackedParts:
        """Return the original, with the job's tables and these layers, distilled if they are."""
        model, packs = self.model(), self.several("packs") if layers else []
        packed = [
            PackedLayer(model, layer.schemes(self.allocation), self._final_pack(layer.layer, pack))
            for layer, pack in zip(layers, packs, strict=True)
        ]
        tables = []
        for table in self.several("tables"):
            scheme = Quant(**table.metrics["scheme"])
            tables.append(PackedTable(model, table.metrics["parameters"], scheme, table.open()))
        return PackedParts(model, packed, tables)

    def _final_pack(self, layer: int, pack: Input) -> Checkpoint:
        if distilled := self.inputs.get("distill"):
            names = [
                n for n in distilled.record.files if n.startswith(f"{distilled_folder(layer)}/")
            ]
            # Of the pack's tensors, these hold at least the ones that were trained.
            trained = [distilled.folder / name for name in sorted(names)]
            return Checkpoint([*(pack.folder / name for name in pack.record.files), *trained])
        return pack.open()

    def quantized_model(self, layers: Sequence[SchemeSettings] = ()) -> BlockModel:
        """Open the original, or the file to refine, with the job's tables and packed layers."""
        packed = self.packed_parts(layers)
        return self.model(checkpoint=packed.over(self.init_gguf.file or packed.original.checkpoint))

    def exports(self) -> dict[Export, Path]:
        """Return the path of each export that the job reads. The first stands for the run."""
        paths = {export: self.inputs["export"].folder / export.path for export in EXPORTS.values()}
        return {export: path for export, path in paths.items() if path.exists()}

    def exported_model(self, export: Export | None = None, path: Path | None = None) -> BlockModel:
        """Open one of `exports`, by default the first, or the like of it that is at `path`."""
        export = export or next(iter(self.exports()))
        path = path or self.exports()[export]
        weights = exporter_of(export, GgufOptions(self.places)).read(path, self.model())
        return self.model(path if export.is_folder else None, weights)

    def model_with_extras(self, path: Path) -> BlockModel:
        """Open a GGUF export of any run, from the file and the folder that lies beside it."""
        weights = read_with_extras(path, self.sources.trust_remote_code)
        return self.model(path.with_name(GGUF_EXTRAS), weights)

    @cached_property
    def places(self) -> Places | None:
        """Where the converter's file has the weights, if the run starts from one.

        An export and a trimmed file each keep a copy, for the jobs that read them.
        """
        is_original = any(job.declaration is ORIGINAL_GGUF for job in self._job.inputs("match"))
        roles = ("match",) if is_original else ("export", "convert", "match")
        folders = (self.inputs[role].folder for role in roles if role in self.inputs)
        path = next((folder / PLACES for folder in folders if (folder / PLACES).exists()), None)
        places = Places.load(path) if path else None
        # Layers are keyed by an older match, which is therefore mended here and not run again.
        if places and places.format == 1 and self._job.declaration in (TRIM, EXPORT):
            return self.find_places()
        return places

    def find_places(self) -> Places:
        return find_places(self.model(), self.base_gguf(), "convert" in self.inputs, self.report)

    def base_gguf(self) -> Path:
        """Return the base file. Any job after `trim` gets it without the layers' matrices."""
        if self.sources.base_gguf:
            return self.sources.base_gguf
        convert = self.inputs["convert"]
        return convert.folder / (BASE_GGUF if BASE_GGUF in convert.record.files else TRIMMED_GGUF)

    @contextmanager
    def original_gguf(self, name: str) -> Iterator[Path]:
        """Yield the converter's file as repaired, or else our own. Both are too quick to keep."""
        with TemporaryDirectory(dir=self.folder) as folder:
            path = Path(folder, "original.gguf")
            if self.places:
                model = self.model()
                filled(repaired(self.base_gguf(), model), self.places, model).write(path)
            else:
                unquantized_file(self.model(), name, {}, Path(folder)).write(path)
            yield path

    def tokenizer(self) -> Any:
        return load_tokenizer(self.sources.model, self.sources.trust_remote_code)

    @cached_property
    def init_gguf(self) -> InitGguf:
        path = self.sources.init_gguf
        return InitGguf(GgufCheckpoint(path, self.model()) if path else None)

    def save(self, name: str, tensors: dict[str, Tensor]) -> None:
        if self.runtime.process_group.is_rank_zero:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            save_tensors(self.folder / name, tensors)

    def check_plan(self, model: BlockModel) -> None:
        """Refuse a config whose plan, made from config.json, doesn't fit the model or a file."""
        check_structure(model, self._config, self.sources.shape)
        if self.places:
            check_base(self.places, self._config, self.sources.shape)
        if GGUF.name in self._config.export:
            check_scales(model, self._config, self.sources.shape)
        if file := self.init_gguf.file:
            check_same_model(file, model)
            check_same_fine_tune(file, self.tokenizer(), self.report)

    def rehearse(self, model: BlockModel) -> None:
        """Refuse a model that can't be exported and scored. `match` tries a converter's file."""
        is_copied = self.sources.init_gguf or self._config.gguf.from_converter
        exports = [e for e in exports_of(self._config.export) if e is not GGUF or not is_copied]
        with TemporaryDirectory(dir=self.folder) as folder:
            rehearse(model, exports, Path(folder))
            if GGUF in exports:
                check_own_file(self.model(), Path(folder))
            elif path := self.sources.init_gguf:
                refined = self.model(checkpoint=self.init_gguf.file)
                check_base_file(path, repaired(path, model), refined, Path(folder))

    def earlier_result(self) -> tuple[Path, Record] | None:
        """Return what the job made under this key before one of its inputs changed."""
        return self.results.find(self._job)

    def superseded(self) -> list[Record]:
        """Return the job's records under other configs, unless it has been asked to run again."""
        records = self.results.superseded(self._job)
        return [] if any(record.key == self._job.key for record in records) else records

    @property
    def loading_seconds(self) -> float:
        return sum(model.loading_seconds for model in self._models)
