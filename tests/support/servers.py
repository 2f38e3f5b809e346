"""Runs a server on a free port of the loopback interface, and talks to it."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from ipu_kit.serving import Limits, Server


class Client:
    def __init__(self, port, name="m"):
        self.port, self.name = port, name

    def send(self, path, body=None, headers=None):
        """Returns the connection, on which the answer has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, (dict, list)) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        return answer(self.send(path, body, headers))

    @property
    def infer_path(self):
        return f"/v2/models/{self.name}/infer"

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0)

    def triton(self):
        return closing(triton.InferenceServerClient(f"127.0.0.1:{self.port}"))

    def infer(self, arrays, binary=True, **options):
        inputs = []
        for name, array in arrays.items():
            inputs.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array, binary_data=binary)
        with self.triton() as client:
            result = client.infer(self.name, inputs, **options)
        return {each["name"]: result.as_numpy(each["name"]) for each in result.get_response()["outputs"]}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def await_pending(self, count):
        wait_until(lambda: self.metric("ipu_kit_pending_requests") == count)


def answer(connection):
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if "json" in response.getheader("content-type") else text


def tensors(**arrays):
    """The JSON body of an inference request."""
    inputs = [
        {"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape, "data": x.ravel().tolist()}
        for name, x in arrays.items()
    ]
    return {"inputs": inputs}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(model, api_key=None, limits=None, **options):
    """Yields a client, whose `server` and `ending` are the server and the future of its `run`."""
    with Server("m", port=0, api_key=api_key, limits=Limits(**limits or {})) as server, ThreadPoolExecutor(
        1
    ) as pool:
        client = Client(server.port)
        client.server, client.ending = server, pool.submit(server.run, model, **options)
        try:
            wait_until(lambda: client.call("/health")[0] == 200 or client.ending.done())
            if client.ending.done():
                client.ending.result()
            yield client
        finally:
            server.stop()


@contextmanager
def held(owner, method):
    """Calls of the method wait until the block ends. Yields an event that is set when one does."""
    original, entered, released = getattr(owner, method), threading.Event(), threading.Event()

    def waiting(*arguments, **named):
        entered.set()
        released.wait(60)
        return original(*arguments, **named)

    setattr(owner, method, waiting)
    try:
        yield entered
    finally:
        delattr(owner, method)
        released.set()
