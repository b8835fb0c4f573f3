"""Export a model from huggingface.co with Optimum, and keep one of the files that it writes, or with "." all."""

import shutil
import sys
import tempfile
from pathlib import Path

from optimum.exporters.onnx import main_export


def main(output: str, repository: str, task: str, filename: str = "model.onnx") -> None:
    with tempfile.TemporaryDirectory() as folder:
        main_export(repository, export := Path(folder, "export"), task, do_validation=False)
        shutil.move(export / filename, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
