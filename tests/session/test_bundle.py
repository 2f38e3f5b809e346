import json
from pathlib import Path

import pytest
import torch
from support.small_models import Forward, assert_same_state, eager_update, emulated, mlp, placements, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.capture.bundle import Bundle
from ipu_kit.prepare.export import export_bundle

FORMAT_1 = Path(__file__).parents[1] / "data" / "bundle-format-1"


def pipeline(**options):
    return emulated(micro_batch_size=2, accumulation_factor=3, enable_pipelining=True, **options)


def export(directory, model=None, loss="cross_entropy"):
    strategy = emulated(micro_batch_size=2)
    export_bundle(strategy, model or mlp(), rows(2), directory, loss=loss, optimizer=ik.Optimizer("sgd"))
    return Bundle(directory)


def assert_trains_like_eager(bundle, model, loss="cross_entropy"):
    strategy = pipeline(scopes={"blocks.1": {"ipu": 1}})
    with strategy.build(bundle, rows(2), loss=loss, optimizer=ik.Optimizer("sgd", lr=0.5)) as session:
        session.run(*rows(6))
        eager_update(model, torch.optim.SGD(model.parameters(), lr=0.5), *rows(6))
        assert_same_state(session.state_dict(), model.state_dict())
        assert placements(session)["head"] == {(1, 1)}


def test_a_bundle_trains_under_a_new_placement(tmp_path):
    model = mlp()
    model.embed.requires_grad_(False)
    assert_trains_like_eager(export(tmp_path, model), model)


def test_a_format_1_bundle_still_opens():
    from safetensors.torch import load_file

    model = mlp()
    model.load_state_dict(load_file(FORMAT_1 / "weights.safetensors"))
    assert_trains_like_eager(Bundle(FORMAT_1), model)


def test_a_traced_loss_is_part_of_the_bundle_and_inference_can_do_without_it(tmp_path):
    bundle = export(tmp_path, loss=nn.CrossEntropyLoss())
    assert (bundle.input_names, bundle.micro_batch_size) == (["x", "target"], 2)
    assert_trains_like_eager(bundle, mlp(), loss=None)
    x = rows(5)[0]
    with emulated(micro_batch_size=2).build(bundle, (x,)) as session:
        torch.testing.assert_close(session.predict(x), {"output": mlp()(x).detach()})


def test_scopes_set_in_code_and_counters_survive(tmp_path):
    def forward(m, x):
        x = m.norm(x)
        with ik.NameScopeHelper("tail", ipu=1):
            return m.head(x)

    bundle = export(tmp_path, Forward(forward, norm=nn.BatchNorm1d(6), head=nn.Linear(6, 3)))
    with pipeline().build(bundle, loss="cross_entropy", optimizer=ik.Optimizer("sgd")) as session:
        session.run(*rows(6))
        assert placements(session)["tail/head"] == {(1, 1)}
        assert session.state_dict()["norm.num_batches_tracked"] == 3


def test_another_shape_is_refused(tmp_path):
    with pytest.raises(ik.ModelError, match=r"exported for 'x' of shape \[2, 6\].*not \[4, 6\]"):
        emulated(micro_batch_size=4).build(export(tmp_path), rows(4)[:1])


@pytest.mark.parametrize("name", ["bundle.json", "weights.safetensors", "inference.onnx"])
def test_a_truncated_file_is_reported(tmp_path, name):
    export(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(ik.ModelError, match="is damaged"):
        emulated().build(Bundle(tmp_path))


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "bundle.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ik.ModelError, match="Upgrade"):
        Bundle(tmp_path)


def test_a_batch_norm_called_twice_keeps_its_statistics_in_a_bundle(tmp_path):
    model = Forward(
        lambda m, x: m.head(m.norm(x) * m.norm(x.exp())), norm=nn.BatchNorm1d(6), head=nn.Linear(6, 3)
    )
    bundle, optimizer = export(tmp_path, model), ik.Optimizer("sgd", lr=0.5)
    with emulated(micro_batch_size=2).build(
        bundle, rows(2), loss="cross_entropy", optimizer=optimizer
    ) as session:
        session.run(*rows(2))
        eager_update(model, torch.optim.SGD(model.parameters(), lr=0.5), *rows(2))
        assert_same_state(session.state_dict(), model.state_dict(), 1e-4)
