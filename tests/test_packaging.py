import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the top down: each folder may import those after it.
FOLDERS = {"compiler": "ilc", "targets": "ilc/targets", "passes": "ilc/passes", "runtime": "ilc/runtime"}


@pytest.fixture
def source():
    """A clean copy of what is installed."""
    unwanted = shutil.ignore_patterns("__pycache__", "build", "*.egg-info", ".*")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, Path("source", folder), ignore=unwanted)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    return Path("source").absolute()


def install(what):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", "installed", "--upgrade"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, what], check=True)


def python(*arguments):
    """-S leaves out the hook of the editable install, so only what was installed here can be found."""
    paths = os.pathsep.join([os.path.abspath("installed"), sysconfig.get_path("purelib")])
    return subprocess.check_output(
        [sys.executable, "-S", *arguments], env=os.environ | {"PYTHONPATH": paths}, text=True
    )


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.*") if path.suffix != ".pyc"}


def test_the_wheel_is_whole_and_compiles_outside_the_checkout(g, source):
    files = {f"{package}/{name}" for folder, package in FOLDERS.items() for name in files_in(source / folder)}
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", source], check=True
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("ilc/")} == files - {"ilc/runtime/pyproject.toml"}
        wheel.extractall("installed")
    g.output(g.Relu(g.given(g.rand(3))))
    g.save()
    assert "verified on" in python("-m", "ilc", "compile", "model.onnx")


@pytest.mark.full
def test_both_packages_install_from_a_git_url_side_by_side(g, source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add all"]):
        subprocess.run([*git, *step], check=True)
    for part in ("", "#subdirectory=runtime"):
        install(f"git+{source.as_uri()}{part}")
    g.output(g.Neg(g.input("x", g.rand(2)), out="y"))
    g.save()
    assert "verified on" in python("-m", "ilc", "compile", "model.onnx")
    both = """if True:
        import ilc, ilc_runtime, numpy
        print([each.load("model.cpu.ilc").run({"x": numpy.ones(2, "f")}) for each in (ilc, ilc_runtime)])
    """
    assert python("-c", both).count("[-1., -1.]") == 2


@pytest.mark.full
@pytest.mark.linux
def test_the_loader_installs_alone_and_runs_released_artifacts(source, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/tmp")  # each file of bytecode holds the path at which pip made it
    files = files_in(source / "runtime") - {"pyproject.toml"}
    install(source / "runtime")
    assert files_in("installed/ilc_runtime") == files
    assert sum(path.stat().st_size for path in Path("installed").rglob("*") if path.is_file()) < 800_000
    (metadata,) = Path("installed").glob("*.dist-info/METADATA")
    assert re.findall(r"^Requires-Dist: ([^;\n]*)$", metadata.read_text(), re.MULTILINE) == ["numpy>=2"]
    script = """if True:
        import sys, numpy as np
        before = set(sys.modules)
        import ilc_runtime
        for path in sys.argv[1:]:
            model = ilc_runtime.load(path)
            feeds = {x.name: np.ones([n if isinstance(n, int) else 2 for n in x.shape], x.dtype) for x in model.inputs}
            print(model.manifest["format_version"], all(np.isfinite(y).all() for y in model.run(feeds).values()))
        print(*{name.partition(".")[0] for name in {*sys.modules} - before} - sys.stdlib_module_names - {"numpy"})
    """
    released = [ROOT / f"tests/runtime/released/format-{version}.cpu.ilc" for version in (1, 2)]
    assert python("-c", script, *released) == "1 True\n2 True\nilc_runtime\n"


def test_the_loader_s_extras_ask_for_what_ilc_does():
    whole, loader = (tomllib.loads((x / "pyproject.toml").read_text())["project"] for x in (ROOT, ROOT / "runtime"))
    for extra, wanted in loader["optional-dependencies"].items():
        assert {*wanted} <= {*whole["dependencies"], *whole["optional-dependencies"].get(extra, ())}


def test_imports_run_one_way():
    order = list(FOLDERS)
    for level, folder in enumerate(order):
        for path in (ROOT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
            modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
            for parts in (module.split(".") for module in modules if module.split(".")[0] == "ilc"):
                imported = parts[1] if parts[1:] and parts[1] in order else "compiler"
                assert order.index(imported) >= level, f"{path} imports {'.'.join(parts)}"
                assert folder != "runtime", f"{path} must also work as ilc_runtime"


def test_the_ir_the_general_passes_and_the_driver_know_nothing_of_decoders():
    folders = [folder for folder in (ROOT / "passes").iterdir() if folder.is_dir() and folder.name != "generation"]
    driver = [ROOT / "compiler/pipeline" / f"{name}.py" for name in ("driver", "job", "prepare", "quantize", "stages")]
    for path in (*driver, *(path for folder in (*folders, ROOT / "compiler/checking") for path in folder.glob("*.py"))):
        assert not re.search("(?i:decoder|generation)|tokenizer|TOKENIZER", path.read_text()), path  # not the operator


def test_no_folder_is_crowded():
    modules = Counter(path.parent for folder in FOLDERS for path in (ROOT / folder).rglob("[!_]*.py"))
    assert {folder for folder, count in modules.items() if count > 16} == set()
