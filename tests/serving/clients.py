import json
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import fields

import numpy as np
import openai
import psutil
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from ilc.serving.app import Application
from ilc.serving.local import running
from ilc.serving.settings import Limits, Service


@contextmanager
def served(models, name="m", **settings):
    """A model, or a dict of them, in this process. It gives the port."""
    models, settings = models if isinstance(models, dict) else {name: models}, {"request_bytes": 100_000} | settings
    limits = Limits(**{each.name: settings.pop(each.name) for each in fields(Limits) if each.name in settings})
    service = Service({}, limits=limits, **{"max_batch": 8} | settings)
    application = Application(service, {name: [model] for name, model in models.items()})
    with socket.create_server(("127.0.0.1", 0)) as listener, running(application, service, listener):
        yield listener.getsockname()[1]


@contextmanager
def ilc_serve(*arguments):
    command = [sys.executable, "-m", "ilc", "serve", "--port", str(port := free_port()), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"http://127.0.0.1:{port}/v2/models/" in process.stdout.readline()
            yield port, psutil.Process(process.pid)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0


def openai_client(port, key="any"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=direct)


def soon(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def triton_inputs(feeds, *binary, transport=triton):
    inputs = [transport.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in feeds.items()]
    return [each.set_data_from_numpy(x, *binary) for each, x in zip(inputs, feeds.values(), strict=True)]


def opened(port, path, body=None, headers=None):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers or {})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as error:
        return error


def fetch(*arguments):
    with opened(*arguments) as response:
        return response.status, json.load(response)


def figure(port, name, headers=None, **labels):
    with opened(port, "/metrics", None, headers) as response:
        samples = [x for each in text_string_to_metric_families(response.read().decode()) for x in each.samples]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def as_json(name, x, datatype="FP32"):
    return {"name": name, "shape": np.shape(x), "datatype": datatype, "data": np.asarray(x).tolist()}
