"""Fetching llama.cpp's converter, and which models go to it. A small archive stands in for it."""

import ast
import hashlib
import io
import json
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from gguf import GGUFReader, dequantize
from peft import LoraConfig, get_peft_model
from support import converter, llama_cpp
from support.families import edit_config, make_family, stock_load
from support.gguf_files import around
from support.llama_cpp import make_wide_model
from typer.testing import CliRunner

from gsqflow.cli import app
from gsqflow.errors import GsqflowError
from gsqflow.gguf import pinned_converter
from gsqflow.gguf.pinned_converter import SCRIPT, cache_folder, fetch, is_cached

TREE = "llama_cpp_python-1/vendor/llama.cpp/"
FILES = {
    SCRIPT: b"import sys\nopen(sys.argv[-1], 'w').write('converted')\n",
    "conversion/base.py": b"# base\n",
    "gguf-py/gguf/__init__.py": b"",
}
TYPED = {"quant": {"format": "q8_0", "bits": 8}, "gumbel": {"steps": 0}}


def write_archive(path):
    """Besides the converter, it has members of every kind that must not be unpacked."""
    others = {"src/llama.cpp": b"int x;", "conversion/../../../escaped": b"x", "/absolute": b"x"}
    with tarfile.open(path, "w:gz") as archive:
        link = tarfile.TarInfo(f"{TREE}conversion/link.py")
        link.type, link.linkname = tarfile.SYMTYPE, "base.py"
        for name, data in (FILES | others).items():
            (member := tarfile.TarInfo(TREE + name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
        archive.addfile(link)


def contents(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Pin an archive on loopback, with an empty cache."""
    (site := tmp_path / "site").mkdir()
    write_archive(archive := site / "source.tar.gz")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site))
    listing = "".join(f"{hashlib.sha256(FILES[n]).hexdigest()} {n}\n" for n in sorted(FILES))
    pin = pinned_converter.Pin(
        version="1",
        url=f"http://127.0.0.1:{server.server_port}/{archive.name}",
        size=archive.stat().st_size,
        sha256=hashlib.sha256(archive.read_bytes()).hexdigest(),
        unpacked=hashlib.sha256(listing.encode()).hexdigest(),
    )
    monkeypatch.setattr(pinned_converter, "PIN", pin)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield SimpleNamespace(archive=archive, requests=requests)
        server.shutdown()


def test_it_is_fetched_once_and_says_so(served, tmp_path, capsys):
    assert fetch() == tmp_path / "caches/gsqflow/converter-1" / SCRIPT
    assert "Fetching llama.cpp's converter" in capsys.readouterr().err
    unpacked = {n: data for n, data in contents(tmp_path / "caches").items() if ".lock" not in n}
    assert unpacked == {f"gsqflow/converter-1/{name}": data for name, data in FILES.items()}
    (bytecode := cache_folder() / "conversion/__pycache__").mkdir()
    (bytecode / "base.pyc").write_text("as Python leaves it")
    fetch()
    assert len(served.requests) == 1 and not capsys.readouterr().err


@pytest.mark.parametrize("stated", ["", "relative"])
def test_the_cache_is_in_the_home_folder_by_default(tmp_path, monkeypatch, stated):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", stated)
    assert cache_folder().parent == tmp_path / ".cache/gsqflow"


def test_runs_that_start_together_fetch_it_once(served):
    with ThreadPoolExecutor(4) as pool:
        scripts = list(pool.map(lambda _: fetch().read_bytes(), range(4)))
    assert scripts == [FILES[SCRIPT]] * 4 and len(served.requests) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "conversion/base.py").write_text("# bass\n"),
        lambda folder: (folder / "json.py").write_text("# would be imported"),
        lambda folder: shutil.rmtree(folder / "gguf-py"),
        lambda folder: (shutil.rmtree(folder), folder.touch()),
    ],
)
def test_a_damaged_cache_is_replaced(served, damage, capsys):
    damage(folder := fetch().parent)
    (killed := folder.with_name(f".{folder.name}.partial")).mkdir()
    (killed / "half.py").touch()
    fetch()
    assert contents(folder) == FILES and not killed.exists()
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + b"\0", bytes.upper])
def test_nothing_is_taken_from_another_archive(served, change):
    served.archive.write_bytes(change(served.archive.read_bytes()))
    for source in (None, served.archive):
        with pytest.raises(GsqflowError, match="so none of it was used"):
            fetch(source)
    assert not cache_folder().exists()


def test_a_machine_without_a_network_takes_the_archive_as_a_file(served, tmp_path):
    carried = served.archive.rename(tmp_path / "carried.tar.gz")
    with pytest.raises(GsqflowError, match=r"Download http.* `gsqflow fetch-converter --archive"):
        fetch()
    with pytest.raises(GsqflowError, match="No such file"):
        fetch(tmp_path / "absent.tar.gz")
    outcome = CliRunner().invoke(app, ["fetch-converter", "--archive", str(carried)])
    assert outcome.stdout == f"{fetch()}\n" and is_cached() and len(served.requests) == 1


def test_a_cache_that_cannot_be_written_is_explained(served, tmp_path):
    (tmp_path / "caches").touch()
    with pytest.raises(GsqflowError, match="Set XDG_CACHE_HOME"):
        fetch()


def keys(project):
    return {name: job.key for name, job in project.survey().plan.jobs.items()}


def test_a_plan_fetches_nothing_and_goes_by_the_pin_alone(served, tmp_path, monkeypatch):
    make_family(tmp_path / "model", "granitemoe")
    project = around(tmp_path, **TYPED)
    before = keys(project)
    assert "convert" in before and not served.requests and not (tmp_path / "caches").exists()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert keys(project) == before
    monkeypatch.setattr(pinned_converter, "PIN", replace(pinned_converter.PIN, sha256="0"))
    moved = {name for name, key in keys(project).items() if key != before[name]}
    assert moved == {"convert", "match", "trim", "preflight", "export", "evaluate"}


def test_a_run_converts_with_no_further_step(served, tmp_path):
    make_family(tmp_path / "model", "granitemoe")
    (project := around(tmp_path, **TYPED)).finish(until="convert")
    assert (project.output / "convert/base.gguf").read_text() == "converted"
    assert not project.survey().notices
    assert not [name for name, data in contents(project.output).items() if b"caches" in data]


def test_a_family_that_it_lacks_is_refused_by_the_plan(tmp_path):
    make_family(model := tmp_path / "model", "granitemoe")
    edit_config(model, lambda values: values.update(architectures=["NovelForCausalLM"]))
    with pytest.raises(GsqflowError, match=r"doesn't know NovelForCausalLM.*`export: hf`"):
        around(tmp_path, **TYPED).survey()
    (tmp_path / "newer.py").touch()
    assert "convert" in keys(around(tmp_path, **TYPED, gguf={"converter": "newer.py"}))
    assert "convert" not in keys(around(tmp_path))  # which exports hf


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("changes", "is_converted"), [({}, False), ({"splitter": "unknown"}, True), (DYNAMIC, True)]
)
def test_a_llama_goes_to_it_only_if_our_writer_would_refuse(tmp_path, changes, is_converted):
    make_wide_model(tmp_path / "model", layers=1, **changes)
    assert ("convert" in keys(around(tmp_path, **TYPED))) == is_converted
    assert "convert" in keys(around(tmp_path, **TYPED, gguf={"converter": "pinned"}))


def test_a_unigram_tokenizer_goes_to_it(tmp_path):
    make_wide_model(tmp_path / "model", layers=1)
    description = json.loads((path := tmp_path / "model/tokenizer.json").read_text())
    path.write_text(json.dumps(description | {"model": {"type": "Unigram", "byte_fallback": True}}))
    assert "convert" in keys(around(tmp_path, **TYPED))


def test_what_it_would_convert_wrongly_is_refused(tmp_path):
    make_wide_model(tmp_path / "model", layers=1, hidden_act="gelu")
    with pytest.raises(GsqflowError, match="always has SiLU, and not gelu"):
        around(tmp_path, **TYPED).survey()


def test_the_list_of_architectures_is_the_pinned_converters():
    converter.require()
    module = ast.parse((converter.FOLDER / "conversion/__init__.py").read_text())
    named = {each.target.id: each.value for each in module.body if isinstance(each, ast.AnnAssign)}
    assert pinned_converter.architectures() == set(ast.literal_eval(named["TEXT_MODEL_MAP"]))


@pytest.mark.long
def test_a_llama_that_our_writer_refuses_runs_in_llama_cpp_with_its_adapter(tmp_path, monkeypatch):
    converter.require()
    llama_cpp.call("llama-perplexity", "--version")
    monkeypatch.setattr(pinned_converter, "fetch", lambda: Path(converter.__file__))
    make_wide_model(model := tmp_path / "model", splitter="gpt-2", layers=1, **DYNAMIC)
    lora = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    (adapted := get_peft_model(stock_load(model), lora)).save_pretrained(tmp_path / "adapter")
    for path in (tmp_path / "adapter").glob("adapter_*"):
        path.rename(model / path.name)
    project = around(tmp_path, **TYPED, adapter="merge")
    assert project.finish().metrics["llama_cpp"]["problem"] is None
    tensors = GGUFReader(project.output / "convert/base.gguf").tensors
    (stored,) = (each for each in tensors if each.name == "blk.0.attn_v.weight")
    merged = adapted.merge_and_unload().model.layers[0].self_attn.v_proj.weight.detach()
    assert dequantize(stored.data, stored.tensor_type) == pytest.approx(merged.numpy(), rel=0.01)
