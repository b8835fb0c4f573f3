"""The `ilc` command. Each subcommand imports what it needs as it runs, so that `run` and `inspect` start quickly."""

from typing import Any

import click

import ilc
from ilc.cli import build, compile, export, generate, inspect, measure, run, serve, targets, verify
from ilc.cli.terminal import plain_words

_COMMANDS = [
    *(compile.compile_command, build.build_command, verify.verify, inspect.inspect, export.export, targets.targets),
    *(run.run, generate.generate, generate.chat, serve.serve, measure.bench, measure.profile),
]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with plain_words():
            return super().invoke(ctx)


@click.group(cls=_Commands, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ilc.__version__, prog_name="ilc")
def main() -> None:
    """An ahead-of-time compiler for ONNX models."""
