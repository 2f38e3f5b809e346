import random
from contextlib import closing

import numpy as np
import pytest
import torch

from ipu_kit.errors import ConfigError, IpuKitError, ModelError
from ipu_kit.job.data.binding import bind
from ipu_kit.job.data.sources import Sources
from ipu_kit.job.data.splits import DatasetSplit, Rows
from ipu_kit.job.models import signature_of
from ipu_kit.job.schema import Data


def splits(**keys):
    sources = Sources(Data.model_validate(keys), seed=0)
    return sources.get("train"), sources.get("eval")


def from_factory(tmp_path, expression):
    (tmp_path / "rows.py").write_text(
        "import numpy as np, torch\nfrom torch.utils.data import *\n"
        f"x, y = torch.randn(5, 2), torch.arange(5)\ndef build():\n    return {expression}\n"
    )
    return splits(factory=f"{tmp_path}/rows.py:build")


def test_the_digits_have_a_fixed_held_out_split():
    train, held_out = splits(builtin="digits")
    assert (train.rows, held_out.rows) == (1437, 360)
    example = held_out.example(4)
    assert example["images"].shape == (4, 1, 8, 8)
    assert list(example["images"][0, 0, 0] * 16) == [0, 0, 5, 13, 9, 1, 0, 0]
    assert list(example["labels"]) == [0, 5, 0, 5]


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x": np.array([{}, {}])}, "never unpickled"),
        ({"x": np.array(["a", "b"])}, "dtype <U1"),
        ({"x": np.zeros((3, 2)), "y": np.zeros(4)}, r"x is \[3, 2\], y is \[4\]"),
        ({"x": np.zeros((0, 2))}, "no rows"),
        ({}, "no arrays"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, expected):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ConfigError, match=expected):
        splits(train=f"{tmp_path}/a.npz")


def test_no_damaged_file_raises_a_foreign_error(tmp_path):
    path, generator = tmp_path / "a.npz", random.Random(0)
    np.savez_compressed(path, x=np.arange(40.0))
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ConfigError, match=r"a\.npz"):
            splits(train=str(path))
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([generator.randrange(256)]) + whole[index + 1 :])
        try:
            assert list(splits(train=str(path))[0].arrays["x"]) == list(range(40))
        except ConfigError as error:
            assert "data.train" in str(error)


@pytest.mark.parametrize(
    ("expression", "names", "has_eval"),
    [
        ("x, y", ["arr_0", "arr_1"], False),
        ("{'x': x.numpy(), 'y': y.tolist()}", ["x", "y"], False),
        ("(x, y), (x, y)", ["arr_0", "arr_1"], True),
        ("{'train': TensorDataset(x, y), 'eval': (x, y)}", ["arr_0", "arr_1"], True),
        ("random_split(TensorDataset(x.repeat(2, 1)), [5, 5])", ["arr_0"], True),
        ("[{'x': x[i], 'y': i} for i in range(5)]", ["x", "y"], False),
    ],
)
def test_what_a_factory_may_return(tmp_path, expression, names, has_eval):
    train, held_out = from_factory(tmp_path, expression)
    example = train.example(3)
    assert (train.rows, list(example), example[names[0]].shape) == (5, names, (3, 2))
    assert (held_out is not None) == has_eval


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("None", "returned None"),
        ("DataLoader(TensorDataset(x))", "Return its dataset"),
        ("5", "is a int"),
        ("{'train': (x, y), 'test': (x, y)}", "'test'"),
        ("1 / 0", r"rows\.py:5 with ZeroDivisionError"),
    ],
)
def test_what_a_factory_may_not_return(tmp_path, expression, expected):
    with pytest.raises(IpuKitError, match=expected):
        from_factory(tmp_path, expression)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index == 7:
            raise KeyError("no such image")
        return torch.rand(3 if index == 8 else 2), np.random.rand(), random.random()


def read(workers, *requests):
    asked = (Rows(np.array(indices), np.full(len(indices), epoch)) for indices, epoch in requests)
    with closing(DatasetSplit("data.train", Noisy(), 0, workers).batches(asked)) as batches:
        return np.concatenate([np.column_stack(list(batch.values())) for batch in batches])


def test_augmentation_depends_on_the_row_and_the_epoch_alone():
    alone = read(0, ([0, 1, 2, 3], 0), ([0], 1))
    assert len(np.unique(alone)) == alone.size
    np.testing.assert_array_equal(read(1, ([3, 2], 0), ([0], 1), ([0], 0)), alone[[3, 2, 4, 0]])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("index", "expected"), [(7, r"sample 7 failed at .*test_data"), (8, "fixed shapes")])
def test_a_bad_sample_is_named(workers, index, expected):
    with pytest.raises(ModelError, match=expected) as caught:
        read(workers, ([0, index], 0))
    assert "Traceback" not in str(caught.value)


def bound(parameters, arrays, has_loss=True, training=True, target=None):
    model = type("Model", (torch.nn.Module,), {"forward": eval(f"lambda self, {parameters}: None")})()
    keys = {"target": target, "has_loss": has_loss, "training": training}
    binding = bind("data", arrays.split(), signature_of(model), **keys)
    return " ".join(binding.fed), binding.by_name, binding.labels


@pytest.mark.parametrize(
    ("parameters", "arrays", "keys", "expected"),
    [
        ("x", "arr_0 arr_1", {}, ("arr_0 arr_1", False, "arr_1")),
        ("x", "digit x", {}, ("x digit", True, "digit")),
        ("x", "labels images", {}, ("images labels", False, "labels")),
        ("x, y", "y z x", {}, ("y x z", True, "z")),
        ("x", "b a", {"target": "b"}, ("a b", False, "b")),
        ("ids=0, mask=0, labels=0, **rest", "labels mask ids", {}, ("mask ids labels", True, "labels")),
        ("ids=0, mask=0, labels=0, **rest", "ids mask", {"training": False}, ("ids mask", True, None)),
        ("ids=0, labels=0", "ids labels", {"has_loss": False}, ("ids labels", True, "labels")),
        ("x, y", "arr_0 arr_1", {"has_loss": False}, ("arr_0 arr_1", False, "arr_1")),
        ("x", "x y", {"has_loss": False, "training": False}, ("x", True, "y")),
        ("x", "images", {"training": False}, ("images", False, None)),
    ],
)
def test_arrays_bind_by_name_or_in_order(parameters, arrays, keys, expected):
    assert bound(parameters, arrays, **keys) == expected


@pytest.mark.parametrize(
    ("parameters", "arrays", "keys", "expected"),
    [
        ("x", "x", {}, "no labels"),
        ("x", "x y ids", {}, "gives the model x, ids, but it takes x"),
        ("ids, mask", "mask idz y", {}, "Did you mean 'ids'"),
        ("ids=0, kind=0, mask=0, **rest", "ids maks y", {}, "Did you mean 'mask'"),
        ("x", "x y", {"has_loss": False}, "no loss"),
        ("x", "x labels", {"target": "label"}, "Did you mean 'labels'"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(parameters, arrays, keys, expected):
    with pytest.raises(ConfigError, match=expected):
        bound(parameters, arrays, **keys)
