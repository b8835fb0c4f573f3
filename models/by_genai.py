"""Export a language model from huggingface.co with onnxruntime-genai's builder, as a folder."""

import subprocess
import sys
import tempfile


def main(output: str, repository: str, precision: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        flags = "-m", repository, "-o", output, "-p", precision, "-e", "cpu", "-c", cache
        builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
        subprocess.run([*builder, *flags, "--extra_options", "hf_token=false"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
