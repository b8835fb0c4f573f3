"""`ilc verify`."""

from pathlib import Path

import click

from ilc import display
from ilc.cli import report
from ilc.cli.terminal import (
    artifact_argument,
    inputs_option,
    json_option,
    max_error_option,
    show,
    spinner,
    weights_option,
)
from ilc.runtime.errors import MismatchError, UnverifiedError


@click.command()
@artifact_argument
@click.argument("model", required=False)
@inputs_option
@max_error_option
@weights_option
@json_option
def verify(
    path: Path, model: str | None, inputs: Path | None, max_error: float | None, weights: Path | None, as_json: bool
) -> None:
    """Check an artifact against its ONNX model or folder, which is looked for beside it if not given."""
    with spinner() as progress:
        progress("checking against the source")
        from ilc.pipeline.recheck import verify_file

        verification = verify_file(path, model, inputs, max_error, weights)
    notes = (
        [] if verification["same_source"] else [("note", "this is not the file that the artifact was compiled from")]
    )
    show(display.table([*report.verification_rows(verification), *notes]), verification, as_json)
    if verification["status"] in ("mismatch", "not verified"):
        raise (MismatchError if verification["status"] == "mismatch" else UnverifiedError)(verification["reason"])
