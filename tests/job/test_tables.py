"""Tables as people save them, image folders, iterables and `collate_fn`."""

import json

import numpy as np
import pytest
import torch
from support.cli import read_log, write_job

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.job import infer, load_job, train
from ipu_kit.job.data.tables import open_table
from ipu_kit.job.workload import Workload

MODEL = "import torch\ndef build():\n    return torch.nn.Linear(2, 2)\n"
PLAIN = "a,b,kind\n1.5,2,cat\n-3,4e1,dog\n5,.25,cat\n"
EXPECTED = {"input": [[1.5, 2], [-3, 40], [5, 0.25]], "labels": [0, 1, 0]}
RECORDS = [{"a": a, "b": b, "kind": ["cat", "dog"][label]} for (a, b), label in zip(*EXPECTED.values())]


def read(tmp_path, name, content, split="train", **keys):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / "plain.csv").write_text(PLAIN)
    data = {"train": "plain.csv", split: name, "label": "kind", **keys}
    return arrays(Workload(load_job(write_job(tmp_path, MODEL, data=data))).data.get(split))


def arrays(split):
    return {name: array.tolist() for name, array in split.example(split.rows).items()}


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("t.csv", PLAIN, {}),
        ("t.CSV", "\ufeff" + PLAIN.replace(",", ";").replace("\n", "\r\n"), {}),
        ("t.tsv", PLAIN.replace(",", "\t"), {}),
        ("t.csv", "Pets, by size\n\nsep=,\n" + PLAIN.upper() + ",,\n\n", {}),
        ("t.csv", 'a, b, "Kind" \n1.5, 2, Cat\n\n-3, 40, dog\na,b,Kind\n5,0.25,cat\n7,,dog\n8,8,\n', {}),
        ("t.csv", ",a,b,kind,\n0,1.5,2,cat,\n1,-3,40,dog,\n2,5,0.25,cat,\n", {}),
        ("t.csv", PLAIN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        ("t.csv", PLAIN.encode("utf-16"), {"encoding": "utf-16"}),
        ("t.jsonl", "\n\n".join(map(json.dumps, RECORDS)).replace('"a": -3', '"A": -3'), {}),
        ("t.csv", PLAIN.replace("2,cat", "2,\uff43\uff41\uff54."), {"labels": ["cat", "dog"]}),
        ("t.csv", PLAIN.replace("dog", "Cat"), {"labels": ["cat", "Cat"]}),
        ("t.json", json.dumps(RECORDS, indent=1), {}),
    ],
)
def test_a_table_gives_the_same_rows_however_it_is_saved(tmp_path, name, content, keys):
    assert read(tmp_path, name, content, **keys) == EXPECTED


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(RECORDS), tmp_path / "t.parquet")
    assert read(tmp_path, "t.parquet", None) == EXPECTED
    with pytest.raises(ConfigError, match="cannot be read as Parquet"):
        read(tmp_path, "t.parquet", PLAIN)


def test_evaluation_rows_keep_the_training_columns_and_classes_and_all_their_rows(tmp_path):
    found = read(tmp_path, "e.csv", "KIND,id,b,a\nDog,x,2,1\n,y,4,3\n", "eval")
    assert found == {"input": [[1, 2], [3, 4]], "labels": [1, -100]}


@pytest.mark.parametrize(
    ("name", "content", "split", "expected"),
    [
        ("t.csv", PLAIN.replace(",", ";").replace(".", ","), "train", r"line 2: .*'1,5'.*data\.decimal"),
        ("t.csv", PLAIN + "1,2,3,cat\n", "train", "line 5: the row has 4 cells"),
        ("t.csv", PLAIN + '1,2,"cat\n3,4,dog\n', "train", "line 5: the quotes do not pair up"),
        ("t.csv", PLAIN.replace("dog", "d\xf6g").encode("cp1252"), "train", r"line 3: .*data\.encoding"),
        ("t.csv", PLAIN.replace("kind", "kinds"), "train", "no column 'kind'.*Did you mean 'kinds'"),
        ("t.csv", PLAIN.replace("dog", "1"), "train", "mixes numbers and words"),
        ("t.csv", PLAIN.replace("b,", "a,"), "train", "2 columns called 'a'"),
        ("t.csv", "", "train", "is empty"),
        ("t.csv", PLAIN.replace("dog", "dogs"), "eval", "line 3: the label 'dogs' is not one of cat, dog"),
        ("t.csv", PLAIN.replace("-3", ""), "eval", "line 3: the column 'a' is empty"),
        ("t.jsonl", json.dumps(RECORDS[0]) + "\n{'a': 1}\n", "train", "line 2: not valid JSON"),
        ("t.jsonl", '{"x": [1], "kind": 0}\n{"x": [1, 2], "kind": 1}', "train", "line 2: .*fixed shapes"),
        ("t.xlsx", "PK", "train", "Save it as CSV"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, split, expected):
    with pytest.raises(ConfigError, match=expected):
        read(tmp_path, name, content, split)


@pytest.mark.parametrize(
    ("lines", "texts"),
    [
        (['"Wow\t1', 'so "good"\t0'], ['"Wow', 'so "good"']),
        (['"Wow\t1', 'good"\t0'], ['"Wow', 'good"']),
        (['"a ""b""\nc"\t1', "d\t0"], ['a "b"\nc', "d"]),
    ],
)
def test_quotes_in_a_tsv_file_are_text_unless_they_pair_up(tmp_path, lines, texts):
    (tmp_path / "t.tsv").write_text("\n".join(["text\tlabel", *lines]))
    table = open_table("data", tmp_path / "t.tsv", ["text"], "utf-8")
    assert [text for _, (text,) in table.rows(["text"])] == texts


def test_a_dataset_dict_and_its_class_names(tmp_path):
    code = f"""{MODEL}
from types import SimpleNamespace
class Dataset(list):
    column_names, features = ["a", "b", "kind"], {{"kind": SimpleNamespace(names=["dog", "cat"])}}
def data():
    rows = [{{"a": 1, "b": 2, "kind": 1}}, {{"a": 3, "b": 4, "kind": 0}}]
    return {{"test": Dataset(rows), "train": Dataset(rows), "validation": Dataset(rows[1:])}}
"""
    workload = Workload(
        load_job(write_job(tmp_path, code, data={"factory": "model.py:data", "label": "kind"}))
    )
    assert workload.job.data.labels == ["dog", "cat"]
    assert arrays(workload.data.get("eval")) == {"input": [[3, 4]], "labels": [0]}


def test_an_image_folder(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    for name, size, colour in [
        ("red/a.PNG", 5, "red"),
        ("blue/b.bmp", 7, "blue"),
        ("blue/.c.png", 7, "white"),
    ]:
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        pillow.new("RGB", (size, size), colour).save(tmp_path / "images" / name)
    code = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(18, 2))\n"
    path = write_job(tmp_path, code, data={"train": "images", "image_size": [2, 3]})
    batch = Workload(load_job(path)).data.get("train").example(2)
    assert batch["input"].shape == (2, 3, 2, 3)
    assert (batch["input"][:, :, 0, 0].tolist(), batch["labels"].tolist()) == ([[0, 0, 1], [1, 0, 0]], [0, 1])
    assert infer(load_job(path), rows=tmp_path / "images" / "red")["labels"] == ["blue", "red"]
    with pytest.raises(ModelError, match=r"data\.image_size"):
        Workload(load_job(path, ["data.image_size=null"])).training()


STREAMS = f"""{MODEL}
import random
def finite():
    for number in range(20):
        yield torch.rand(2), number % 2
class endless(torch.utils.data.IterableDataset):
    def __init__(self):
        self.chance = random.Random(1)
    def __iter__(self):
        while True:
            yield torch.tensor([self.chance.random(), random.random()]), self.chance.randrange(2)
def ragged():
    return [torch.rand(1 + number % 3) for number in range(20)]
def collate(samples):
    means = torch.stack([sample.mean() for sample in samples])
    return torch.stack([means, torch.rand(len(samples))], 1), (means > 0.5).long()
def padded(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True), torch.zeros(len(samples)).long()
"""


@pytest.mark.parametrize(
    ("data", "half", "whole"),
    [
        ({"factory": "model.py:finite"}, "train.epochs=1", "train.epochs=3"),
        ({"factory": "model.py:finite"}, "train.steps=3", "train.steps=6"),
        ({"factory": "model.py:endless"}, "train.steps=3", "train.steps=6"),
        ({"factory": "model.py:ragged", "collate_fn": "model.py:collate"}, "train.steps=3", "train.steps=6"),
    ],
)
def test_iterables_and_collated_samples_resume_exactly(tmp_path, data, half, whole):
    path, log = write_job(tmp_path, STREAMS, data=data), tmp_path / "run" / "metrics.jsonl"
    train(load_job(path, [whole]))
    expected = read_log(log)
    assert len({record["loss"] for record in expected}) == 6
    train(load_job(path, [half]), overwrite=True)
    train(load_job(path, [whole]), resume=True)
    assert read_log(log) == expected


def test_a_collate_fn_that_pads_each_batch_to_its_own_length_is_named(tmp_path):
    path = write_job(tmp_path, STREAMS, data={"factory": "model.py:ragged", "collate_fn": "model.py:padded"})
    with pytest.raises(ModelError, match="pad to one length"):
        Workload(load_job(path)).training()


OWN_LOSS = """
import torch
class build(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
    def forward(self, x, labels{}):
        logits = super().forward(x)
        return {{"logits": logits, "loss": torch.nn.functional.cross_entropy(logits, labels)}}
"""


@pytest.mark.parametrize("default", ["", "=None"])
@pytest.mark.parametrize(
    ("inputs", "labels", "target"), [("x", "label", None), ("rows", "y", None), ("x", "kind", "kind")]
)
def test_labels_reach_a_model_that_has_another_name_for_them(tmp_path, default, inputs, labels, target):
    path = write_job(tmp_path, OWN_LOSS.format(default), loss=None, target=target)
    rows = dict(np.load(tmp_path / "eval.npz"))
    expected = Workload(load_job(path)).model(*map(torch.from_numpy, rows.values()))["loss"].item()
    np.savez(tmp_path / "eval.npz", **{labels: rows["y"], inputs: rows["x"]})
    assert infer(load_job(path))["eval"]["loss"] == pytest.approx(expected, abs=1e-6)
