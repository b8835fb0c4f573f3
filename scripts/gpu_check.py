"""Checks all that this machine allows of the GPU targets, with no network, and writes one report.

It needs the standard library alone. Each part runs in a process of its own, so that a crash is reported too.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from ast import literal_eval
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
SUITES = {
    "CUDA, with an engine played by CuPy and by PyTorch": "test_cuda_layer.py",
    "The FP8 simulation against real FP8 products": "test_fp8.py",
    "Every GPU target against ONNX Runtime on the CPU": "test_targets.py",
    "ONNX's node tests on the cuda targets": "test_node_tests.py",
}
TIMED = ("minilm", "distilbert-sst2", "vit", "resnet18", "resnet50")
PACKAGES = ("cuda", "cupy", "ilc", "numpy", "nvidia", "onnx", "pytest", "tensorrt", "torch")
_SECONDS, _LINES = 3600, 40
_FIND_GPU = "from ilc.runtime.gpu.cuda import find_gpu as f; g = f(0); print(f'It needs {g}' if type(g) is str else g)"
_LOAD = """
import ilc, sys
try:
    print("It loads. Its self-check:", ilc.load(sys.argv[1]).manifest.get("self_check"))
except ilc.Error as error:
    sys.exit(str(error))
"""


def run(*command: str | Path) -> tuple[int, str]:
    try:
        result = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return result.returncode, result.stdout.strip()


def quoted(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines()[-_LINES:])


def make_importable(folder: Path, wheels: Path | None) -> None:
    """This checkout, whether or not it is installed, and the packages among the wheels."""
    (package := folder / "ilc").mkdir()
    for path in (*(ROOT / "compiler").iterdir(), ROOT / "passes", ROOT / "runtime", ROOT / "targets"):
        (package / path.name).symlink_to(path)
    if wheels:
        flags = ("--quiet", "--no-index", "--no-deps", "--target", folder)
        status, output = run(sys.executable, "-m", "pip", "install", *flags, *wheels.resolve().glob("*.whl"))
        if status:
            sys.exit(f"the wheels in {wheels} cannot be installed:\n{output}")
    sys.path.insert(0, str(folder))
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=paths, ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")


def describe_machine() -> str:
    packages = {f"{each.name} {each.version}" for each in distributions() if str(each.name).startswith(PACKAGES)}
    facts = {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Commit": run("git", "describe", "--always", "--dirty")[1],
        "GPU 0": run(sys.executable, "-c", _FIND_GPU)[1],
        "Driver": run("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader")[1],
        "Packages": ", ".join(sorted(packages)),
    }
    return "\n".join(f"- {name}: {'; '.join(text.splitlines()[-8:])}" for name, text in facts.items())


def run_suite(name: str, folder: Path, tally: Counter[str]) -> str:
    results = folder / f"{name}.xml"
    flags = ("-m", "gpu", "-p", "no:cacheprovider", "--tb=short", "-o", "junit_family=xunit1", f"--junitxml={results}")
    flags += ("-o", "faulthandler_timeout=900")  # a hang then shows where
    status, output = run(sys.executable, "-m", "pytest", *flags, f"tests/on_gpu/{name}")
    if not results.exists():
        tally["failed"] += 1
        return f"It ended with status {status} before it could give its results:\n\n{quoted(output)}"
    lines, failures, skipped = [], [], Counter[str]()
    for case in ElementTree.parse(results).iter("testcase"):
        if (skip := case.find("skipped")) is not None:
            # A whole file's skip is the text of a tuple that ends with the reason.
            skipped[skip.get("message", "") if skip.get("type") else literal_eval(skip.text or "")[-1]] += 1
            continue
        faults = [*case.findall("failure"), *case.findall("error")]
        measured = "".join(f": {each.get('value')}" for each in case.iter("property"))
        tally[outcome := "failed" if faults else "passed"] += 1
        lines.append(f"- {outcome}: `{case.get('name')}`{measured}")
        failures += [f"\n`{case.get('name')}`:\n\n{quoted(each.text or '')}" for each in faults]
    tally["skipped"] += skipped.total()
    return "\n".join([*lines, *(f"- {count} skipped: {reason}" for reason, count in skipped.items()), *failures])


def try_artifact(path: Path, tally: Counter[str]) -> str:
    status, output = run(sys.executable, "-X", "faulthandler", "-c", _LOAD, path.resolve())
    tally["failed" if status else "passed"] += 1
    return quoted(output)


def time_models(tally: Counter[str]) -> str:
    if not (models := [name for name in TIMED if (ROOT / ".cache" / "models" / f"{name}.onnx").exists()]):
        return "No model is at hand. Where there is a network, `scripts/model resnet50` fetches one."
    status, output = run(sys.executable, "-m", "scripts.benchmarks.gpu", *models)
    tally["failed"] += bool(status)
    return output


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__.partition("\n")[0])
    parser.add_argument("artifacts", nargs="*", type=Path, help="artifacts of your own to load")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.md"), help="by default %(default)s")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="packages to use for this run alone")
    parser.add_argument("--no-timings", action="store_true", help="leave out the timings, which take longest")
    options, tally, sections = parser.parse_args(), Counter[str](), []

    def add(title: str, text: str) -> None:
        """The report is whole after each part, in case a later one is cut off."""
        sections.append(f"## {title}\n\n{text}\n".replace(str(ROOT), ".").replace(f"{Path.home()}{os.sep}", "~/"))
        print(sections[-1], flush=True)
        options.output.write_text("\n".join([f"# ilc's GPU check: {summary()}\n", *sections]), encoding="utf-8")

    def summary() -> str:
        return ", ".join(f"{tally[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))

    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ilc-") as folder:
        make_importable(Path(folder), options.wheels)
        add("Machine", describe_machine())
        for title, name in SUITES.items():
            add(title, run_suite(name, Path(folder), tally))
        has_gpu = tally["passed"] > 0
        for path in options.artifacts:
            add(f"Loading {path.name}", try_artifact(path, tally))
        if has_gpu and not options.no_timings:
            add("Timings", time_models(tally))
    print(f"{summary()}. The report is {options.output}.")
    sys.exit(1 if tally["failed"] else 0 if has_gpu else "Nothing could be checked on a GPU.")


if __name__ == "__main__":
    main()
