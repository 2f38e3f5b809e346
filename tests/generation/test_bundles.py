"""A generator in a bundle."""

import json
import shutil
from pathlib import Path

import pytest
from support.language_models import language_model, prompts
from support.small_models import emulated

import ipu_kit as ik
from ipu_kit.capture.bundle import Bundle
from ipu_kit.generation import processors

FIXTURE = Path(__file__).parents[1] / "data" / "generator-bundle-format-1"
RECORDED = json.loads(FIXTURE.with_suffix(".json").read_text())


def test_a_format_1_bundle_gives_the_tokens_and_the_text_that_transformers_gave(monkeypatch):
    monkeypatch.setattr(processors, "_library", lambda: None)
    strategy = emulated(scopes={"model.layers.1": {"ipu": 1}})
    with strategy.build_generator(Bundle(FIXTURE), batch_size=3, chunk_size=4) as generator:
        for case in RECORDED["cases"]:
            assert generator.generate(**RECORDED["inputs"], **case["settings"]).tolist() == case["tokens"]
        assert "".join(generator.stream(RECORDED["chat"], max_new_tokens=5)).strip() == RECORDED["answer"]


def test_an_exported_encoder_decoder_takes_any_batch_size_and_keeps_its_defaults(tmp_path):
    model = language_model("t5", num_layers=1)
    emulated().export_generator(model, tmp_path, max_length=16, defaults={"max_new_tokens": 5})
    with emulated().build_generator(Bundle(tmp_path), batch_size=2) as generator:
        assert (
            generator.generate(**prompts(model)).tolist()
            == model.generate(**prompts(model), max_new_tokens=5).tolist()
        )
        with pytest.raises(ik.ConfigError, match="no tokenizer"):
            generator.submit("text")


def test_misuse_and_damage_are_named(tmp_path):
    assert "max_length=24" in emulated().check_generator(Bundle(FIXTURE), max_length=32)[0].message
    assert "build_generator" in emulated().check(Bundle(FIXTURE))[0].message
    assert (
        "export_generator"
        in emulated().check_generator(Bundle(FIXTURE.with_name("bundle-format-1")))[0].message
    )
    copy = Path(shutil.copytree(FIXTURE, tmp_path / "copy"))
    (copy / "tokenizer.json").write_text("{}")
    assert "damaged" in emulated().check_generator(Bundle(copy))[0].message
