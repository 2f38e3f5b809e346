"""PopART skips unknown names in silence, so its variables are compared with ours, and so is what it reads out."""

import pytest
import torch
from support.small_models import emulated, mlp, rows

import ipu_kit as ik
from ipu_kit import emulator
from ipu_kit.graph import onnx_export


def train(model=None, optimizer="adam", **options):
    optimizer = ik.Optimizer(optimizer, lr=0.1)
    return emulated(**options).build(model or mlp(), rows(2), loss="cross_entropy", optimizer=optimizer)


@pytest.mark.parametrize(
    ("optimizer", "change", "message"),
    [
        ("adam", lambda names: names - {"Accl1___head.weight"}, "'Accl1___head.weight' is missing"),
        ("sgd", lambda names: names | {"Accl___head.bias"}, "'Accl___head.bias' is unexpected"),
    ],
)
def test_other_names_fail_the_build(monkeypatch, optimizer, change, message):
    listed = emulator.TrainingSession.getTensorIds
    monkeypatch.setattr(emulator.TrainingSession, "getTensorIds", lambda self: change(listed(self)))
    with pytest.raises(ik.ModelError, match=message):
        train(optimizer=optimizer)


def test_another_type_fails_an_inference_build(monkeypatch):
    monkeypatch.setattr(emulator.InferenceSession, "getInfo", lambda *_: emulator.TensorInfo("FLOAT16", [3]))
    with pytest.raises(ik.ModelError, match=r"is float16\[3\], not float32"):
        emulated().build(mlp(), rows(2)[:1])


def test_a_variable_that_popart_leaves_unread_is_not_handed_out(monkeypatch):
    session, make = train(), emulator.PyWeightsIO
    monkeypatch.setattr(
        emulator, "PyWeightsIO", lambda arrays: make({k: v for k, v in arrays.items() if k != "head.bias"})
    )
    with pytest.raises(ik.DeviceError, match=r"no value for the variable 'head\.bias'"):
        session.state_dict()


@pytest.mark.parametrize("byte", [0xA5, 0x5A])
def test_a_value_that_looks_unread_is_read(byte):
    model = mlp()
    model.head.bias.detach().view(torch.uint8).fill_(byte)
    assert torch.equal(train(model).state_dict()["head.bias"], model.head.bias)


def test_synthetic_data_gives_no_stale_memory():
    with pytest.warns(ik.IpuKitWarning, match="synthetic data"):
        session = train(popart_options={"syntheticDataMode": "Zeros"})
    session.detach()
    assert session.run(*rows(2))["loss"].isnan().all()
    with pytest.raises(ik.ConfigError, match="no weight can be read"):
        session.state_dict()


def test_the_state_that_popart_appends_to_the_weights_file_is_dropped(monkeypatch, tmp_path):
    prepare = emulator.TrainingSession.prepareDevice

    def appending(self, load):
        with next(tmp_path.glob("*/weights.bin")).open("ab") as file:
            file.write(bytes(1000))
        prepare(self, load)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(onnx_export, "INLINE_LIMIT", 0)
    monkeypatch.setattr(emulator.TrainingSession, "prepareDevice", appending)
    with train():
        assert next(tmp_path.glob("*/weights.bin")).stat().st_size == sum(
            4 * p.numel() for p in mlp().parameters()
        )
