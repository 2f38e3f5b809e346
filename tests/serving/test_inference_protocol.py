import gzip
import json

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from support.servers import Client, answer, held, serving, tensors, wait_until
from support.small_models import emulated

import ipu_kit as ik
from ipu_kit.errors import MachineFault
from ipu_kit.serving import Server


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(10, 3), torch.nn.Linear(3, 4)

    def forward(self, x, kind):
        return {"scores": self.head(x + self.table(kind)), "sideways": (2 * x).T}


torch.manual_seed(0)
MODEL = Scorer()


def rows(count, seed=0):
    random = np.random.RandomState(seed)
    return {"x": random.randn(count, 3).astype("f"), "kind": random.randint(10, size=count)}


def expected(inputs):
    with torch.no_grad():
        return {
            name: x.numpy() for name, x in MODEL(**{k: torch.tensor(v) for k, v in inputs.items()}).items()
        }


def assert_right(reply, inputs):
    status, body = reply
    assert status == 200, body
    found = {each["name"]: np.reshape(each["data"], each["shape"]) for each in body["outputs"]}
    for name, values in expected(inputs).items():
        np.testing.assert_allclose(found[name], values, atol=1e-5)


@pytest.fixture(scope="module")
def session():
    with emulated(micro_batch_size=2, batches_per_step=2).build(MODEL, rows(2)) as built:
        yield built


@pytest.fixture(scope="module")
def client(session):
    limits = {"max_body": 20_000, "max_rows": 50, "max_answer": 1000}
    with serving(session, limits=limits, labels=list("abcd")) as started:
        yield started


@pytest.mark.parametrize("count", [1, 4, 11])
@pytest.mark.parametrize(
    "options", [{}, {"binary": False}, {"request_compression_algorithm": "gzip", "model_version": "1"}]
)
def test_tritonclient_gets_what_torch_computes(client, count, options):
    found = client.infer(rows(count), **options)
    for name, values in expected(rows(count)).items():
        np.testing.assert_allclose(found[name], values, atol=1e-5)


def test_tritonclient_reads_health_metadata_and_classes(client):
    with client.triton() as own:
        assert own.is_server_live() and own.is_server_ready() and own.is_model_ready("m")
        assert not own.is_model_ready("other") and not own.is_model_ready("m", "2")
        assert "binary_tensor_data" in own.get_server_metadata()["extensions"]
        metadata = own.get_model_metadata("m")
        assert own.get_model_config("m")["input"][1]["data_type"] == "TYPE_INT64"
    assert [list(each.values()) for each in metadata["inputs"] + metadata["outputs"]] == [
        ["x", "FP32", [-1, 3]],
        ["kind", "INT64", [-1]],
        ["scores", "FP32", [-1, 4]],
        ["sideways", "FP32", [3, -1]],
    ]
    found = client.infer(rows(3), outputs=[triton.InferRequestedOutput("scores", class_count=2)])
    assert list(found) == ["scores"] and found["scores"].shape == (3, 2)
    best = expected(rows(3))["scores"].argmax(1)
    assert [text.decode().split(":")[1:] for text in found["scores"][:, 0]] == [
        [str(i), "abcd"[i]] for i in best
    ]


def changed(index, **fields):
    body = tensors(**rows(1))
    body["inputs"][index].update(fields)
    return body


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("{", 400, "Invalid JSON"),
        ("[" * 5000, 400, "Invalid JSON"),
        (b"\xff\xfe", 400, "Invalid JSON"),
        ([], 400, "object"),
        (changed(0, name="xx"), 400, "no input 'xx'"),
        (changed(0, name="kind"), 400, "twice"),
        (changed(0, datatype="FP8"), 400, "datatype"),
        (changed(0, shape=[1, 4]), 400, "3 values"),
        (changed(0, shape=[-1, 3]), 400, "shape"),
        (changed(0, shape=[3, 1]), 400, "takes [-1, 3]"),
        (changed(0, shape=[0, 3], data=[]), 400, "1 to 50 rows"),
        (changed(0, data=[1, "2", 3]), 400, "FP32 values"),
        (changed(0, data=[[1, 2], [3]]), 400, "FP32 values"),
        (changed(0, data=[1, 2, 10**400]), 400, ""),
        (changed(0, datatype="BYTES", data=["a", "b", "c"]), 400, "cannot be BYTES"),
        (changed(0, parameters={"binary_data_size": 12}), 400, "binary_data_size"),
        (changed(0, parameters={"shared_memory_region": "r"}), 400, "shared memory"),
        (changed(1, data=[1.5]), 400, "INT64 values"),
        (changed(1, data=[10]), 400, "only"),
        (changed(1, data=[2**32]), 400, "does not fit"),
        (changed(1, data=[2**64]), 400, "beyond"),
        (changed(1, datatype="FP32"), 400, "must be int64"),
        (changed(1, shape=[2], data=[1, 2]), 400, "same number of rows"),
        (tensors(x=rows(1)["x"]), 400, "needs the inputs kind"),
        ({**tensors(**rows(1)), "outputs": [{"name": "score"}]}, 400, "Did you mean 'scores'"),
        (tensors(**rows(51)), 400, "1 to 50 rows"),
        (tensors(**rows(50)), 413, "outputs would take"),
        (" " * 2_000_000, 413, "larger than 20000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_what_is_wrong(client, body, status, words):
    found, error = client.call(client.infer_path, body)
    assert found == status and words in error["error"]


def test_a_body_is_limited_however_it_comes(client):
    path = client.infer_path
    assert client.call(path, iter([b" " * 9000] * 3))[0] == 413
    assert client.call(path, gzip.compress(b" " * 1_000_000), {"Content-Encoding": "gzip"})[0] == 413
    assert client.call(path, b"plain", {"Content-Encoding": "gzip"})[0] == 400
    assert client.call(path, b"{}", {"Inference-Header-Content-Length": "many"})[0] == 400
    assert client.call("/v2/models/other/infer", tensors(**rows(1)))[0] == 404
    assert client.call("/nowhere") == (404, {"error": "Not Found: GET /nowhere"})


def test_requests_share_a_step_and_the_abandoned_take_no_row(session):
    with serving(session) as client:
        with held(session, "predict") as entered:
            connections = [client.send(client.infer_path, tensors(**rows(1)))]
            entered.wait()
            gone = client.send(client.infer_path, tensors(**rows(40)))
            client.await_pending(2)
            connections += [client.send(client.infer_path, tensors(**rows(n, n))) for n in (1, 3)]
            client.await_pending(4)
            gone.close()
            client.await_pending(3)
        for connection, inputs in zip(connections, [rows(1), rows(1, 1), rows(3, 3)]):
            assert_right(answer(connection), inputs)
        wait_until(lambda: client.metric("ipu_kit_batch_rows_count") == 2)
        assert client.metric("ipu_kit_batch_rows_sum") == 5
        assert client.metric("ipu_kit_requests_total", endpoint="infer", status="499") == 1


def test_a_full_queue_refuses_at_once_and_a_drain_answers_the_rest(session):
    with serving(session, limits={"max_queue": 1}) as client:
        with held(session, "predict"):
            connections = [client.send(client.infer_path, tensors(**rows(1, seed))) for seed in range(5)]
            client.await_pending(5)
            assert client.call(client.infer_path, tensors(**rows(1))) == (
                503,
                {"error": "The queue is full. Try again shortly."},
            )
            client.server.stop()
            assert client.call("/v2/health/ready")[0] == 503 and client.call("/v2/health/live")[0] == 200
            assert "shutting down" in client.call(client.infer_path, tensors(**rows(1)))[1]["error"]
        for seed, connection in enumerate(connections):
            assert_right(answer(connection), rows(1, seed))
        client.ending.result(10)


def test_a_drain_ends_at_its_timeout(session):
    with serving(session, limits={"drain_timeout": 0}) as client:
        with held(session, "predict") as entered:
            connection = client.send(client.infer_path, tensors(**rows(9)))
            entered.wait()
            client.server.stop()
        assert answer(connection)[0] == 503


def test_a_body_that_stalls_is_given_up(session):
    with serving(session, limits={"body_timeout": 0.05}) as client:
        assert client.call(client.infer_path, b"{", {"Content-Length": "9"})[0] == 408


def test_a_device_fault_answers_503_and_ends_the_server(session, monkeypatch):
    def fail(**_):
        raise ik.DeviceError("link 3 is down")

    with serving(session) as client:
        monkeypatch.setattr(session, "predict", fail)
        assert client.call(client.infer_path, tensors(**rows(1)))[0] == 503
        with pytest.raises(MachineFault, match="link 3"):
            client.ending.result(10)


def test_the_api_key_guards_all_but_the_probes(session):
    with serving(session, api_key="s3cret") as client:
        for key in ("", "Bearer s3cre", "Basic s3cret", "Bearer é"):
            for path, body in ((client.infer_path, "{}"), ("/v1/models", None), ("/metrics", None)):
                assert client.call(path, body, {"Authorization": key})[0] == 401
        assert client.call("/v2/health/ready")[0] == 200
        assert [model.id for model in client.openai("s3cret").models.list()] == ["m"]
    with pytest.raises(ik.ConfigError, match="not empty"):
        Server(port=0, api_key="")


def test_a_server_is_live_before_it_is_ready_and_holds_its_port():
    with Server(port=0) as server:
        assert server.url == f"http://127.0.0.1:{server.port}"
        assert [Client(server.port).call(f"/v2/health/{what}")[0] for what in ("live", "ready")] == [200, 503]
        with pytest.raises(ik.ConfigError, match="already in use"):
            Server(port=server.port)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def together(client, session, arrays):
    """The answers to requests that are all waiting when the device comes free."""
    with held(session, "predict") as entered:
        first = client.send(client.infer_path, tensors(x=np.ones((1, 2), "f")))
        entered.wait()
        connections = []
        for x in arrays:
            head = {"name": "x", "datatype": "FP32", "shape": [len(x), 2]}
            header = json.dumps(
                {"inputs": [{**head, "parameters": {"binary_data_size": 8 * len(x)}}]}
            ).encode()
            lengths = {"Inference-Header-Content-Length": str(len(header))}
            connections.append(client.send(client.infer_path, header + np.float32(x).tobytes(), lengths))
        client.await_pending(1 + len(arrays))
    answer(first)
    return [(status, body.get("outputs", [{}])[0].get("data")) for status, body in map(answer, connections)]


def test_rows_that_depend_on_each_other_stay_apart():
    session = emulated(micro_batch_size=4).build(Function(lambda x: x - x.mean(0)), (torch.ones(4, 2),))
    with pytest.warns(ik.IpuKitWarning, match="depends on the other rows"), serving(session) as client:
        found = together(client, session, [[[1, 1], [3, 3]], [[50, 50]]])
    assert found == [(200, [-1, -1, 1, 1]), (200, [0, 0])]


def test_nan_from_one_request_reaches_no_other():
    session = emulated(micro_batch_size=4).build(
        Function(lambda x: x + torch.relu(-x * x).sum(0)), (torch.ones(4, 2),)
    )
    with serving(session) as client:
        assert together(client, session, [[[np.nan, 1]], [[2, 3]]]) == [(422, None), (200, [2, 3])]


def test_a_request_that_fails_a_value_guard_fails_alone():
    model = Function(lambda x: x * 2 if (x >= 0).all() else x)
    session = emulated(micro_batch_size=4, value_guards=True).build(model, (torch.ones(4, 2),))
    with serving(session) as client:
        assert together(client, session, [[[-1, 1]], [[2, 3]]]) == [(400, None), (200, [4, 6])]


def test_labels_are_optional_and_give_the_loss_of_their_own_rows():
    model, x, y = torch.nn.Linear(3, 4), rows(5)["x"], np.arange(5) % 4
    session = emulated(micro_batch_size=2).build(model, (x[:2], y[:2]), loss="cross_entropy")
    (data, labels), scores = session.input_names, model(torch.tensor(x)).detach()
    with serving(session) as client:
        assert [each["name"] for each in client.call("/v2/models/m")[1]["inputs"]] == [data]
        (found,) = client.infer({data: x}).values()
        loss = client.infer({data: x, labels: y})["loss"]
    np.testing.assert_allclose(found, scores, atol=1e-5)
    assert loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(scores, torch.tensor(y)).item(), 1e-5
    )


def test_a_model_with_state_takes_whole_steps_in_turn():
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 1))

        def forward(self, x):
            return self.total.add_(x) * 1

    ones = np.ones((2, 1), "f")
    with serving(emulated(micro_batch_size=2).build(Total(), (ones,))) as client:
        assert client.call(client.infer_path, tensors(x=ones[:1]))[0] == 400
        assert [client.infer({"x": ones})["output"].sum() for _ in range(2)] == [2, 4]


@pytest.mark.filterwarnings("ignore:The model needs its own padding token")
@pytest.mark.parametrize(
    ("obeys_mask", "pad_token_id", "total"), [(True, None, 5), (False, 9, 5), (False, None, None)]
)
def test_tokens_are_padded_only_where_that_changes_nothing(obeys_mask, pad_token_id, total):
    class Sum(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            kept = attention_mask if obeys_mask else input_ids != 9
            return (input_ids * kept + 0 * attention_mask).float().sum(1)

    example = dict.fromkeys(["input_ids", "attention_mask"], np.ones((2, 4), np.int64))
    with serving(emulated(micro_batch_size=2).build(Sum(), example), pad_token_id=pad_token_id) as client:
        status, body = client.call(client.infer_path, tensors(input_ids=np.array([[2, 3]])))
    assert body["outputs"][0]["data"] == [total] if total else status == 400


def test_a_training_session_is_refused():
    model = torch.nn.Linear(3, 1)
    example, optimizer = (torch.ones(2, 3), torch.ones(2, 1)), torch.optim.SGD(model.parameters(), 0.1)
    session = emulated().build(model, example, loss="mse", optimizer=optimizer)
    with Server(port=0) as server, pytest.raises(ik.ConfigError, match="would train"):
        server.run(session)
