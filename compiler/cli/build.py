"""`ilc build`."""

import re
from pathlib import Path
from typing import Any

import click

from ilc.cli import report
from ilc.cli.terminal import (
    PATH,
    artifact_argument,
    assignments,
    json_option,
    show,
    spinner,
    with_options,
)
from ilc.cli.termination import tidy_termination


def _value_ranges(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, list[int]]:
    if any(item.rpartition("=")[2].count(":") != 2 for item in items):
        raise click.BadParameter("it is not of the form size=1x1:64x64:512x512")
    return assignments(":xX,", "size=1x1:64x64:512x512")(context, parameter, items)


def _profiles(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> list[dict[str, list[int]]]:
    parse = assignments(":", "batch=1:1:4,length=1:32:64")
    between = r"(?<=\d)[\s,]+(?=[^=]+=)"  # after a size, and before the next name
    return [parse(context, parameter, tuple(re.split(between, item.strip(" ,")))) for item in items]


self_check_option = click.option(
    "--self-check/--no-self-check", default=True, help="Check code that cannot run here as it loads.  [default: on]"
)
ENGINE_OPTIONS = {
    "gpu": click.option("--gpu", multiple=True, metavar="smNN", help="A GPU to build for, if not this machine's."),
    "builder": click.option("--builder", metavar="NAME", help="tensorrt or tensorrt-rtx.  [default: the first usable]"),
    "workspace": click.option("--workspace", metavar="SIZE", help="The most scratch memory for a kernel, as in 2GB."),
    "timing_cache": click.option("--timing-cache", type=PATH, help="Keep TensorRT's timings in this file."),
    "compatibility": click.option(
        "--compatibility", multiple=True, metavar="LEVEL", help="version, same-capability or ampere-plus."
    ),
    "values": click.option(
        "--values",
        multiple=True,
        metavar="INPUT=MIN:TYPICAL:MAX",
        callback=_value_ranges,
        help="The range of an input whose values decide shapes.",
    ),
    "profile": click.option(
        "--profile",
        multiple=True,
        metavar="NAME=MIN:TYPICAL:MAX,...",
        callback=_profiles,
        help="A further optimization profile, inside the ranges of --dim. Repeatable.",
    ),
}


@click.command("build")
@artifact_argument
@click.option("-o", "--output", type=PATH, help="The new artifact.  [default: it replaces ARTIFACT]")
@with_options(ENGINE_OPTIONS.values())
@click.option("--verify/--no-verify", default=True, help="Check the engine on this machine's GPU.  [default: on]")
@self_check_option
@json_option
@tidy_termination()
def build_command(
    path: Path, output: Path | None, verify: bool, self_check: bool, as_json: bool, **options: Any
) -> None:
    """Build the engine of a trt artifact: one that was deferred, or a new one for another GPU or TensorRT."""
    with spinner() as progress:
        from ilc.pipeline.engines import build_engine

        built = build_engine(path, output or path, options, verify, self_check, progress)
    show(
        report.summary(built.path, built.manifest),
        {"path": str(built.path), "cached": False, **built.manifest},
        as_json,
    )
