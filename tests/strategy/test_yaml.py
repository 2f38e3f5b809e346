import random

import pytest
import yaml

from ipu_kit import ConfigError, IpuKitWarning, IpuStrategy
from ipu_kit.config.yaml import dump_yaml, parse_yaml

NAMED = """\
base: &base
  micro_batch_size: 4  # café
  enable_fp16: True
  scopes: {"**.layer.3": {ipu: 1}}
scaled: &scaled {loss_scaling: 6e4, micro_batch_size: 8}
big:
  accumulation_factor: 16
  <<: [*scaled, *base]
"""
BIG = IpuStrategy(
    micro_batch_size=8,
    enable_fp16=True,
    scopes={"**.layer.3": {"ipu": 1}},
    loss_scaling=60000,
    accumulation_factor=16,
)
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))


@pytest.fixture
def load(tmp_path):
    def load(content, config=None):
        path = tmp_path / "s.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return IpuStrategy.from_yaml(path, config=config)

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends(load, encoding, newline):
    assert load(NAMED.replace("\n", newline).encode(encoding), "big") == BIG


def test_merges_agree_with_pyyaml_and_share_nothing():
    text = NAMED.replace("6e4", "6.0e+4")
    data = parse_yaml(text, "s").data
    assert data == yaml.safe_load(text)
    assert data["big"]["scopes"] is not data["base"]["scopes"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("6e-5", 6e-5),
        ("-.5", -0.5),
        ("1_000", 1000),
        ("010", 10),
        ("0x10", 16),
        ("1:30", "1:30"),
        ("2024-01-01", "2024-01-01"),
        ("False", False),
        ("no", False),
        ("'no'", "no"),
        ("!!str 1", "1"),
        ("!!float 1", 1.0),
        ("", None),
        ("{1.10: a, on: b, 7: c}", {"1.10": "a", "on": "b", 7: "c"}),
    ],
)
def test_scalars(text, value):
    read = parse_yaml(f"key: {text}", "s").data["key"]
    assert (read, type(read)) == (value, type(value))
    assert parse_yaml(dump_yaml([value, text]), "s").data == [value, text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("device: ipu\nmesh: [2]\ndevice: auto\n", r"s.yaml:3.*repeated.*line 1"),
        ("device: ipu\nscopes:\n  a:\n    ipus: 1\n", r"s.yaml:4.*Did you mean 'ipu'"),
        ("mesh:\n  - 2\n  - two\n", r"s.yaml:3.*whole number"),
        ("scopes:\n\ta: {ipu: 1}\n", r"s.yaml:2.*tab"),
        ("scopes:\n\u00a0\u00a0a: {ipu: 1}\n", r"s.yaml:2.*non-breaking"),
        ("mesh: [2]\ndevice:\u00a0ipu\ntarget: bow\n", r"s.yaml:2.*non-breaking"),
        ("cache_path: \u201ccache\u201d\n", r"s.yaml:1.*curly"),
        ("scopes:\n  **.dense: {ipu: 1}\n", r's.yaml:2.*"\*\*.dense"'),
        ("scopes: {*: {ipu: 1}}\n", r'quotes: "\*"'),
        ("scopes: {a: {ipu:1}}\n", "space after the colon"),
        ("scopes: !!python/object/apply:dict []\n", "tag !!python/object/apply:dict is not allowed"),
        ("mesh: &loop [*loop]\n", "no complete &loop anchor"),
        ("mesh: [2\ndevice: ipu\n", "not valid YAML"),
        ("mesh: [2]\n---\ndevice: ipu\n", "second YAML document"),
        ("device: ipu\n\x1a", r"s.yaml:2.*control character"),
        (b"device: ipu\n# caf\xe9\n", r"s.yaml:2.*Save it as UTF-8"),
        ("# nothing\n", "empty"),
        ("loss_scaling: '128'\n", "remove the quotes"),
        ("- a\n", "key: value"),
        ("format_version: 2\n", "Upgrade"),
        ("model: {}\nenable_fp16: true\n", "under 'strategy:'"),
        (NAMED, "named configs: base, scaled, big"),
        ("7: 1\n", "s.yaml:1.*7"),
        ("popart_options: {tensorLocationSettingsOverride: {w: {storge: 1}}}", "Did you mean 'storage'"),
        pytest.param("".join(f"key{n}: 1\n" for n in range(200)), "Only the first 50", id="many mistakes"),
        pytest.param("#" * 300_000, "256 KiB", id="size"),
        pytest.param("mesh: " + "[" * 50_000, "32 levels", id="nesting"),
        pytest.param(ALIAS_TOWER, "32 levels", id="nesting by aliases"),
        pytest.param(ALIAS_BOMB, "100,000 values", id="expansion"),
    ],
)
def test_the_cause_is_named(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_an_unknown_config_gets_near_matches(load):
    with pytest.raises(ConfigError, match="Did you mean 'big'"):
        load(NAMED, "bgi")


def test_a_missing_file_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match="Cannot read"):
        IpuStrategy.from_yaml(tmp_path / "absent.yaml")


def test_damaged_files_raise_nothing_foreign(load):
    rng = random.Random(0)
    refused = 0
    for _ in range(300):
        text = list(NAMED)
        for _ in range(2):
            text[rng.randrange(len(text))] = rng.choice("\t\n :{}[]*&!?|%\"'\\-0\u2028")
        try:
            load("".join(text), "big")
        except ConfigError:
            refused += 1
    assert refused > 150


def test_a_jobs_section_has_paths_relative_to_the_job(load, tmp_path):
    strategy = load("model: {onnx: m.onnx}\nstrategy: {cache_path: cache}\n")
    assert strategy.to_dict() == {"cache_path": str(tmp_path / "cache")}
    assert load("model: {onnx: m.onnx}\n") == IpuStrategy()


def test_round_trip(tmp_path):
    strategy = BIG.copy(
        cache_path="1e3", accumulate_outer_fragment={3: [0]}, popart_options={"mergeVarUpdate": 0}
    )
    strategy.add_custom_op("Cube", library="cube.so")
    strategy.scopes["1"] = {"quantize": False}
    assert strategy.to_yaml(tmp_path / "s.yaml") == (tmp_path / "s.yaml").read_text()
    assert IpuStrategy.from_yaml(tmp_path / "s.yaml") == strategy


def test_a_function_is_left_out_with_a_warning():
    with pytest.warns(IpuKitWarning, match="compilation_progress_logger"):
        assert IpuStrategy(compilation_progress_logger=print).to_yaml() == "format_version: 1\n"
