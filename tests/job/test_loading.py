import codecs
import json
from pathlib import Path
from typing import get_args

import pytest
from support.cli import write_job

from ipu_kit.config.yaml import dump_yaml
from ipu_kit.errors import ConfigError
from ipu_kit.graph import losses
from ipu_kit.job import load_job, settings
from ipu_kit.job.loading import json_schema
from ipu_kit.job.schema import LossName

ROOT = Path(__file__).parents[2]
SHIPPED = [
    ("digits_pipeline.yaml", None),
    ("digits_fp16.yaml", None),
    ("digits_scaling.yaml", "replicated"),
    ("minilm_sentiment.yaml", None),
]


def resolve(job):
    return settings.resolved(job, settings.training_strategy(job))


def faults(path, *overrides, purpose="train"):
    with pytest.raises(ConfigError) as caught:
        load_job(path, overrides, purpose=purpose)
    return str(caught.value)


def test_all_problems_come_together_each_with_its_line(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "model: {onnx: absent.onnx}\n"
        "data: {builtin: digit}\n"
        "loss: crossentropy\n"
        "optimizer: {name: adamw, lrr: 3}\n"
        "strategy: {num_ipus: 3, replicated_graph_count: 2}\n"
        "train: {epoch: 3}\n"
    )
    with pytest.raises(ConfigError) as caught:
        load_job(path, ["train.keep_last=many"], purpose="train")
    problems = caught.value.problems
    assert [problem.source for problem in problems] == ["command line", *(f"{path}:{n}" for n in range(1, 7))]
    words = ["'many'", "absent.onnx", "'digits'", "'cross_entropy'", "'lr'", "num_ipus", "'epochs'"]
    assert all(word in problem.message for word, problem in zip(words, problems))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.onnx=train.npz"], "has factory and onnx"),
        (["model.factory=model.py"], "names no function"),
        (["model.class=AutoModel"], "only hf"),
        (["model={hf: a/b, args: {trust_remote_code: true}}"], "run code"),
        (["train.steps=3", "train.epochs=3"], "both epochs and steps"),
        (["schedule=step"], "needs milestones"),
        (["schedule=cosine", "schedule.gamma=0.5"], "exponential or step"),
        (["optimizer=null"], "training needs one"),
        (["data.train=null"], "training needs rows"),
        (["data.train=trian.npz"], "Did you mean 'train.npz'"),
        (["train.global_batch_size=12"], "micro_batch_size 4 x accumulation_factor 2"),
        (["strategy={micro_batch_size: 4}", "train.global_batch_size=10"], "Set it to 8 or 12"),
        (["eval_strategy.num_ipus=3", "eval_strategy.replicated_graph_count=2"], "eval_strategy"),
        (["train.seed=1"], "strategy.random_seed"),
        (["train.output_dir="], "not a path"),
        (["format_version=2"], "format_version"),
        (["format_version='1'"], "got '1'. That is text: remove the quotes."),
        (["epochs"], "no override"),
        (["train.epochs.x=1"], "has no key"),
        (["optimizer.groups=[]", "optimizer.groups.0.lr=1"], "no item 0"),
        (["model.args=!!python/object/apply:os.getcwd []"], "model.args"),
    ],
)
def test_mistakes_are_named(tmp_path, overrides, expected):
    assert expected in faults(write_job(tmp_path), *overrides)


@pytest.mark.parametrize(
    ("override", "keys", "expected"),
    [
        ("strategy.enable_fp16=False", ["strategy", "enable_fp16"], False),
        ("optimizer.lr=6e-5", ["optimizer", "lr"], 6e-5),
        ("optimizer.betas=[0.8, 0.9]", ["optimizer", "betas"], [0.8, 0.9]),
        ("optimizer=sgd", ["optimizer"], {"name": "sgd"}),
        ("optimizer.groups.0.params=**.weight", ["optimizer", "groups", 0, "params"], "**.weight"),
        ("target=007", ["target"], "007"),
        ("target=no", ["target"], "no"),
        ("model.args.sizes.first=3", ["model", "args"], {"sizes": {"first": 3}}),
        ("model.args.offset=-.5", ["model", "args"], {"offset": -0.5}),
        ("schedule.warmup_steps=3", ["schedule"], {"name": "cosine", "warmup_steps": 3}),
        ("strategy.mesh=2", ["strategy", "mesh"], [2]),
        (
            "strategy.available_memory_proportion=.2,.3",
            ["strategy", "available_memory_proportion"],
            [0.2, 0.3],
        ),
        ("strategy.scopes.blocks.2.ipu=1", ["strategy", "scopes", "blocks.2"], {"ipu": 1}),
        ("strategy.scopes.3.ipu=2", ["strategy", "scopes"], {"3": {"ipu": 2}}),
        ("strategy.scopes.a.stage.2.ipu=1", ["strategy", "scopes", "a.stage.2"], {"ipu": 1}),
        ("strategy.scopes.a.stage={ipu: 1}", ["strategy", "scopes", "a.stage"], {"ipu": 1}),
        (
            "strategy.scopes.a.b.shard.c.weight=0,-1",
            ["strategy", "scopes", "a.b", "shard"],
            {"c.weight": [0, -1]},
        ),
        ("strategy.scopes.*.quantize.bits=4", ["strategy", "scopes", "*", "quantize", "bits"], 4),
        ("eval_strategy.micro_batch_size=7", ["eval_strategy"], {"micro_batch_size": 7}),
        ("train.steps=9", ["train", "steps"], 9),
    ],
)
def test_overrides_are_read_as_their_fields_type(tmp_path, override, keys, expected):
    optimizer = {"name": "adamw", "groups": [{"params": ["0"]}]}
    path = write_job(tmp_path, schedule="cosine", optimizer=optimizer, strategy={"scopes": {3: {"ipu": 1}}})
    value = resolve(load_job(path, [override]))
    for key in keys:
        value = value[key]
    assert value == expected


def test_paths_start_from_the_job_file_and_typed_ones_from_the_current_folder(tmp_path, monkeypatch):
    path = write_job(tmp_path / "jobs", strategy={"cache_path": "cache"})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.npz").touch()
    job = load_job(path)
    assert (job.data.train.file, job.strategy.cache_path) == (
        f"{path.parent}/train.npz",
        f"{path.parent}/cache",
    )
    job = load_job(path, ["data.train=train.npz", "data.eval=eval.npz", "train.output_dir=2024"])
    assert job.data.train.file == f"{tmp_path}/train.npz"
    assert job.data.eval.file == f"{path.parent}/eval.npz"
    assert job.output_dir == tmp_path / "2024"


def test_inference_does_not_need_the_training_file(tmp_path):
    path = write_job(tmp_path)
    (tmp_path / "train.npz").unlink()
    assert load_job(path, purpose="infer").data.eval.file.endswith("eval.npz")
    assert "train.npz" in faults(path)


def test_the_global_batch_sets_what_is_left_open(tmp_path):
    path = write_job(tmp_path, strategy={"replicated_graph_count": 2}, train={"global_batch_size": 24})
    assert settings.training_strategy(load_job(path)).micro_batch_size == 12
    assert (
        settings.training_strategy(load_job(path, ["strategy.micro_batch_size=4"])).accumulation_factor == 3
    )


def test_named_jobs_and_keys_that_only_hold_anchors(tmp_path):
    path = tmp_path / "jobs.yaml"
    path.write_text(
        "small: &small\n  x-rate: &rate 6e-5\n  model: {hf: a/b}\n  optimizer: {name: sgd, lr: *rate}\n"
        "large:\n  <<: *small\n  train: {steps: 5}\n"
    )
    job = load_job(path, config="large", purpose="read")
    assert (job.optimizer.lr, job.train.steps, job.output_dir) == (6e-5, 5, tmp_path / "runs" / "large")
    assert "small, large" in faults(path)


@pytest.mark.parametrize(("name", "config"), SHIPPED)
def test_shipped_configs_survive_editors_and_being_resolved(tmp_path, name, config):
    for source in [*(ROOT / "configs").glob("*.py"), *(ROOT / "configs").glob("*.csv")]:
        (tmp_path / source.name).touch()
    text, path = (ROOT / "configs" / name).read_text(), tmp_path / name
    path.write_text(text)
    expected = resolve(load_job(path, config=config, purpose="train"))
    for saved in (codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16")):
        path.write_bytes(saved)
        assert resolve(load_job(path, config=config, purpose="train")) == expected
    elsewhere = tmp_path / "elsewhere" / "job.yaml"
    elsewhere.parent.mkdir()
    elsewhere.write_text(dump_yaml(expected))
    assert resolve(load_job(elsewhere, purpose="train")) == expected


def test_the_loss_names_are_those_that_a_graph_can_take():
    assert set(get_args(LossName)) == set(losses._LOSSES)


def test_the_published_schema_is_current():
    def without_defaults(schema):  # Only newer versions of pydantic spell this one out.
        return {key: value for key, value in schema.items() if (key, value) != ("additionalProperties", True)}

    texts = (ROOT / "docs" / "job.schema.json").read_text(), json_schema()
    published, current = (json.loads(text, object_hook=without_defaults) for text in texts)
    assert published == current, "Run: ipu-kit schema > docs/job.schema.json"
    assert published["$defs"]["Source"]["type"] == ["object", "string"]
