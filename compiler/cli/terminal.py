"""What the commands share: flags, progress and printing."""

import json
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ilc import display
from ilc.runtime.errors import Error
from ilc.writing import needing_room

PATH = click.Path(path_type=Path, readable=False)
artifact_argument = click.argument("path", metavar="ARTIFACT", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
inputs_option = click.option("--inputs", type=PATH, help="Check on these arrays, texts, photos or recordings.")
weights_option = click.option("--weights", type=PATH, help="A safetensors file that replaces initializers by name.")
kv_memory_option = click.option("--kv-memory", metavar="SIZE", help="The limit on a decoder's cache.  [default: 1GB]")
max_error_option = click.option("--max-error", type=float, help="The largest relative L2 error of any output.")


class Number(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def show(for_people: RenderableType, for_programs: object = None, as_json: bool = False) -> None:
    if as_json:
        click.echo(json.dumps(for_programs, indent=2))
        return
    click.echo(display.as_text(for_people, None if sys.stdout.isatty() else 1000))  # lines in a log are better whole


@contextmanager
def plain_words() -> Iterator[None]:
    """Errors and warnings, without the tracebacks and source lines that Python would show."""

    def text(message: object) -> str:
        return "\n".join(str(display.plain(line)) for line in str(message).split("\n"))

    try:
        with warnings.catch_warnings(), needing_room("the command"):
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {text(message)}", err=True)
            yield
    except Error as error:
        raise click.ClickException(text(error)) from error


@contextmanager
def spinner() -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("starting")
        yield lambda step: progress.update(task, description=step)


def assignments(separators: str, example: str) -> Callable[..., dict[str, list[int]]]:
    """Parses repeated NAME=SIZES flags. The name may hold anything, `=` included."""

    def parse(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, list[int]]:
        parsed: dict[str, list[int]] = {}
        for item in items:
            name, _, text = item.rpartition("=")
            sizes = [size.strip() for size in re.split(f"[{separators}]", text.strip(" []()"))]
            if not name or not all(size.isdecimal() for size in sizes):
                raise click.BadParameter(f"{item!r} is not of the form {example}")
            if name.strip() in parsed:
                raise click.BadParameter(f"{name!r} is given twice")
            parsed[name.strip()] = [int(size) for size in sizes]
        return parsed

    return parse


def numbers(kind: Callable[[str], Any], example: str) -> Callable[..., list[Any] | None]:
    """Parses lists such as 1,2,4 and 224x224."""

    def parse(
        context: click.Context, parameter: click.Parameter, given: str | tuple[str, ...] | None
    ) -> list[Any] | None:
        text = ",".join(given) if isinstance(given, tuple) else given
        try:
            return [kind(item) for item in re.split(r"\s*[,xX]\s*|\s+", text.strip(" []()"))] if text else None
        except ValueError as error:
            raise click.BadParameter(f"{text!r} is not of the form {example}") from error

    return parse


def with_options(options: Iterable[Callable[..., Any]]) -> Callable[..., Any]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(list(options)), command)
