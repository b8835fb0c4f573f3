"""The server that one writes without ilc: FastAPI, tokenizers and ONNX Runtime. Its settings are in PEER_SETTINGS."""

import base64
import json
import os

import numpy as np
import onnxruntime
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from tokenizers import Tokenizer

_MODEL, _TOKENIZER, _THREADS = json.loads(os.environ["PEER_SETTINGS"])

app, options, tokenizer = FastAPI(), onnxruntime.SessionOptions(), Tokenizer.from_file(_TOKENIZER)
options.intra_op_num_threads = _THREADS
session = onnxruntime.InferenceSession(_MODEL, options)
tokenizer.no_padding()


class Asked(BaseModel):
    input: str


def _embedded(text: str) -> JSONResponse:
    ids = np.array([tokenizer.encode(text).ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    vector = session.run(None, feeds)[0][0].mean(0)
    encoded = base64.b64encode((vector / np.linalg.norm(vector)).tobytes()).decode()
    return JSONResponse({"data": [{"index": 0, "embedding": encoded}], "usage": {"total_tokens": ids.size}})


@app.post("/v1/embeddings")
def in_a_thread(asked: Asked) -> JSONResponse:
    return _embedded(asked.input)


@app.post("/inline/embeddings")
async def on_the_loop(asked: Asked) -> JSONResponse:
    return _embedded(asked.input)
