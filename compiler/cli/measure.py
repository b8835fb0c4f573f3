"""`ilc bench` and `ilc profile`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ilc
from ilc.cli.terminal import (
    PATH,
    Number,
    artifact_argument,
    assignments,
    json_option,
    kv_memory_option,
    numbers,
    show,
    spinner,
    with_options,
)
from ilc.runtime import artifact
from ilc.runtime.errors import Error, OptionError
from ilc.writing import write_text

if TYPE_CHECKING:
    from ilc.measure.bench import Plan
    from ilc.measure.decoding import Load

_FOR_DECODERS = ("concurrency", "prompt_tokens", "max_tokens", "kv_memory")


def _one_size_each(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, int]:
    found = assignments(":", "sequence=128")(context, parameter, items)
    if any(len(sizes) != 1 for sizes in found.values()):
        raise click.BadParameter("it takes one size, as in sequence=128")
    return {name: size for name, (size,) in found.items()}


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _check_outputs(outputs: list[Path | None], sources: list[Path | None]) -> None:
    taken = [path.resolve() for path in sources if path]
    for path in filter(None, outputs):
        if path.resolve() in taken or path.is_dir():
            raise OptionError(f"{path} is a folder, or another file of this command; give another name")
        taken.append(path.resolve())


_SECONDS = Number(0, 86400, min_open=True)
_shared_options = with_options(
    [
        click.option(
            "--dim", "dims", multiple=True, metavar="NAME=SIZE", callback=_one_size_each, help="For generated inputs."
        ),
        click.option("--device", type=int, help="The index of the GPU.  [default: 0]"),
        click.option("--html", type=PATH, metavar="FILE", help="Write a page with charts."),
        click.option("--trace", type=PATH, metavar="FILE", help="Write a typical call as a Chrome trace."),
        json_option,
    ]
)


@click.command()
@click.argument("artifacts", metavar="ARTIFACT...", type=PATH, nargs=-1, required=True)
@click.option("--baseline", type=PATH, metavar="MODEL.onnx", help="Compare with this model on ONNX Runtime.")
@click.option("--inputs", type=PATH, help="Arrays, text, a photo or a recording, in place of generated inputs.")
@click.option(
    "--batch", "batches", multiple=True, metavar="1,8", callback=numbers(_positive, "1,8"), help="Batch sizes to sweep."
)
@click.option(
    "--threads", multiple=True, metavar="1,2", callback=numbers(_positive, "1,2"), help="[default: one for each core]"
)
@click.option("--budget", "budgets", multiple=True, metavar="p99=20ms", help="Exit with 1 if this is missed.")
@click.option(
    "--seconds", type=_SECONDS, help="Of calls, for each contender and setting.  [default: 1; 10 for a scenario]"
)
@click.option(
    "--scenario",
    type=click.Choice(["single-stream", "server", "offline"]),
    help="Let MLCommons' LoadGen send the requests.",
)
@click.option(
    "--qps",
    type=Number(1e-3, 1e6),
    help="Arrivals a second in the server scenario.  [default: half of a lone caller's]",
)
@click.option("--rounds", type=click.IntRange(1), default=7, help="Turns that each takes.  [default: 7]")
@click.option("--cold/--no-cold", default=True, help="Time starts in fresh processes too.  [default: on]")
@click.option(
    "--concurrency", metavar="1,8", callback=numbers(_positive, "1,8"), help="Requests to a decoder.  [default: 1,8]"
)
@click.option("--prompt-tokens", type=click.IntRange(1), help="In each of those.  [default: 64]")
@click.option("--max-tokens", type=click.IntRange(2), help="That each generates.  [default: 64]")
@kv_memory_option
@_shared_options
def bench(budgets: tuple[str, ...], html: Path | None, trace: Path | None, as_json: bool, **settings: Any) -> None:
    """Time artifacts side by side: cold start, latency, throughput and memory."""
    from ilc.measure.bench import Plan, bench
    from ilc.measure.budgets import judge, parse_budget
    from ilc.measure.reports import page, summaries
    from ilc.measure.scenarios import bench_scenario

    limits = [parse_budget(text) for each in budgets for text in each.split(",")]
    settings |= {name: settings[name] or () for name in ("batches", "threads")}
    for_decoders = {name: x for name in _FOR_DECODERS if (x := settings.pop(name)) is not None}
    scenario, qps = settings.pop("scenario"), settings.pop("qps")
    if qps and scenario != "server":
        raise OptionError("--qps goes with --scenario server")
    if scenario and (html or trace or "concurrency" in for_decoders):
        raise OptionError("--html, --trace and --concurrency do not go with --scenario")
    settings["seconds"] = settings["seconds"] or (10 if scenario else 1)
    plan = Plan(**settings, least_calls=max((each.least_calls for each in limits), default=1))
    _check_outputs([html, trace], [*plan.artifacts, plan.baseline, plan.inputs])
    with spinner() as progress:
        how = _decoders_load(plan, for_decoders)
        if scenario:
            found = bench_scenario(plan, scenario, qps, how, progress)
        else:
            found = _bench_decoders(plan, how, progress) if how else bench(plan, progress)
        found["budgets"] = judge(found, limits, has_baseline=bool(plan.baseline))
        if html or trace:
            progress("profiling")
            threads = next(iter(plan.threads), None)
            first = ilc.profile(
                plan.artifacts[0],
                plan.inputs,
                threads=threads,
                device=plan.device,
                dims=plan.dims,
                seconds=plan.seconds,
            )
    show(summaries.of_bench(found), found, as_json)
    if html:
        write_text(html, page.page_text(first.as_json(), found))
    if trace:
        first.save_trace(trace)
    if missed := [summaries.budget_text(each) for each in found["budgets"] if not each["met"]]:
        raise Error("\n  ".join(["over budget:", *missed]))


def _decoders_load(plan: "Plan", settings: dict[str, Any]) -> "Load | None":
    from ilc.measure.subjects import is_onnx_file

    if is_onnx_file(plan.artifacts[0]) or artifact.read_manifest(plan.artifacts[0]).get("runtime") != "decoder":
        if settings:
            raise OptionError(f"--{min(settings).replace('_', '-')} is for artifacts that generate text")
        return None
    from ilc.measure.decoding import Load

    if plan.inputs or plan.dims or plan.batches or plan.device is not None:
        raise OptionError("a decoder's load is set by --concurrency, --prompt-tokens and --max-tokens")
    return Load(**settings)


def _bench_decoders(plan: "Plan", how: "Load", progress: Callable[[str], None]) -> dict[str, Any]:
    from ilc.measure.decoding import bench_generation

    rows = bench_generation(plan.artifacts, plan.baseline, plan.threads, plan.rounds, how, progress)
    inputs = how.in_words
    return {"inputs": inputs, "warm": [], "cold": [], "generation": rows}


@click.command()
@artifact_argument
@click.argument("inputs", type=PATH, required=False)
@click.option("--text", "texts", multiple=True, help="A text to run on. Repeat it for a batch.")
@click.option("--threads", type=int, help="[default: one for each core]")
@click.option("--seconds", type=_SECONDS, default=2, help="How long to time calls for.  [default: 2]")
@click.option("--kernels", is_flag=True, help="List every kernel, with all its nodes.")
@_shared_options
def profile(
    path: Path,
    inputs: Path | None,
    texts: tuple[str, ...],
    kernels: bool,
    html: Path | None,
    trace: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Split a call of an artifact or an .onnx file among compute, the runtime and the host."""
    from ilc.measure.reports import summaries

    _check_outputs([html, trace], [path, inputs])
    if texts and inputs:
        raise OptionError("give a file or --text, and not both")
    with spinner() as progress:
        progress("profiling")
        found = ilc.profile(path, {"text": texts} if texts else inputs, **settings)
    show(summaries.of_profile(found.as_json(), kernels), found.as_json(), as_json)
    if html:
        found.save_html(html)
    if trace:
        found.save_trace(trace)
