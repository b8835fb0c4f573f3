"""sentence-transformers and transformers, in an environment of their own. Each line of input names one to time."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnxruntime
import openvino
import sentence_transformers as st
import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def export(folder: Path, calibration: list[str]) -> None:
    """With the library's own exporters. Its OpenVINO quantizer downloads a data set, so this calls NNCF itself."""
    (model := st.SentenceTransformer(MODEL, backend="onnx")).save_pretrained(str(folder))
    st.export_optimized_onnx_model(model, "O3", str(folder))
    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    st.export_dynamic_quantized_onnx_model(
        model, "avx512_vnni" if has_vnni else "avx2", str(folder), file_suffix="int8"
    )
    (model := st.SentenceTransformer(MODEL, backend="openvino")).save_pretrained(str(folder))
    samples = nncf.Dataset([dict(model.tokenizer([text], return_tensors="np")) for text in calibration])
    source = openvino.Core().read_model(folder / "openvino/openvino_model.xml")
    quantized = nncf.quantize(source, samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantized, folder / "openvino/openvino_model_int8.xml")


def encoders(folder: Path, threads: int) -> dict[str, Any]:
    session = onnxruntime.SessionOptions()
    session.intra_op_num_threads, session.inter_op_num_threads = threads, 1
    own = {"onnx": {"session_options": session}, "openvino": {"ov_config": {"INFERENCE_NUM_THREADS": threads}}}
    files = {"ONNX, O3": "onnx/model_O3.onnx", "ONNX, INT8": "onnx/model_int8.onnx"}
    files |= {"OpenVINO": "openvino/openvino_model.xml", "OpenVINO, INT8": "openvino/openvino_model_int8.xml"}
    found = {"PyTorch (its default)": st.SentenceTransformer(MODEL)}
    for name, file in files.items():
        kind = file.partition("/")[0]
        found[name] = st.SentenceTransformer(str(folder), backend=kind, model_kwargs={"file_name": file, **own[kind]})
    return found


def main(work: Path, threads: int) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries log to standard output
    torch.set_num_threads(threads)
    if not (folder := work / "peers").exists():
        export(folder, (work / "calibration.txt").read_text().splitlines())
    texts, samples = (work / "sentences.txt").read_text().splitlines(), np.load(work / "audio.npy")
    calls: dict[str, Callable[[], Any]] = {
        name: partial(x.encode, texts) for name, x in encoders(folder, threads).items()
    }
    print(json.dumps(list(calls)), file=replies, flush=True)
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    calls["log-mel"] = lambda: extractor(samples, sampling_rate=16000).input_features
    for line in sys.stdin:
        name, count = json.loads(line)
        start, results = time.perf_counter(), [calls[name]() for _ in range(count)]
        seconds = (time.perf_counter() - start) / count
        np.save(work / "answer.npy", results[0])
        time.sleep(0.3)  # for its threads to stop spinning
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
