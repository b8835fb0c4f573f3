"""Run by another platform's Python, beside the files that test_other_pythons.py writes. It prints what it finds."""

import gc
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ilc_runtime
import numpy as np

found, tempfile.tempdir = {}, tempfile.mkdtemp(dir=Path.cwd())
for name in ("float32", "int8", "decoder"):
    feeds, wanted = (dict(np.load(f"{name}.{side}.npz")) for side in ("inputs", "outputs"))
    shutil.copy(f"{name}.ilc", "live.ilc")
    model = ilc_runtime.load("live.ilc", threads=2)
    shutil.copy("float32.ilc", "next.ilc")
    os.replace("next.ilc", "live.ilc")
    with ThreadPoolExecutor(2) as pool:
        results = [model.run(feeds), *pool.map(model.run, [feeds] * 2)]
    errors = [np.linalg.norm(each[key] - y) / np.linalg.norm(y) for each in results for key, y in wanted.items()]
    found[name] = {"error": float(max(errors)), "variant": model.manifest["variant"]}
    found[name]["checked_itself"] = bool(model.manifest["self_check"])
    if name == "decoder":
        list(generation := model.generate("Hello", max_tokens=8, temperature=0))
        found["prompt"], found["tokens"] = generation.prompt_tokens, generation.tokens
        del generation
    model.close()
    with ilc_runtime.load("live.ilc") as replaced:
        os.remove("live.ilc")
        found[name]["replaced_by"] = replaced.manifest["target"]

with ilc_runtime.load("float32.ilc") as model:
    try:
        model.run(dict(np.load("float32.inputs.npz")) | {"rows": np.array([5000])})
    except ilc_runtime.InputError as error:
        found["refusal"] = str(error)
gc.collect()
found["left"] = os.listdir(tempfile.tempdir)
print(json.dumps(found))
