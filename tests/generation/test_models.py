"""Generation with each kind of model and strategy, against transformers' own."""

import json

import numpy as np
import pytest
import torch
from support.language_models import MODELS, SEQ2SEQ, SIZES, language_model, prompts
from support.small_models import emulated

import ipu_kit as ik
from ipu_kit import emulator


def assert_generates_alike(strategy, model, inputs=None, **options):
    inputs = inputs or prompts(model)
    with strategy.build_generator(model, **{"batch_size": 2, "max_length": 24, **options}) as generator:
        tokens = generator.generate(**inputs, max_new_tokens=10)
    assert tokens.tolist() == model.generate(**inputs, max_new_tokens=10).tolist()
    return generator


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_tokens_of_a_padded_batch_over_two_ipus(kind):
    strategy = emulated(scopes={MODELS[kind][1]: {"ipu": 1}})
    model = language_model(kind, oldest="4.46" if kind in ("gpt2", "llama") else "5")
    assert assert_generates_alike(strategy, model, chunk_size=4).device.num_ipus == 2


def test_one_row_without_chunks_and_with_one_head():
    model = language_model("llama", num_key_value_heads=1, num_hidden_layers=1)
    assert_generates_alike(emulated(), model, batch_size=1, chunk_size=0)


def test_a_source_of_several_pieces():
    model = language_model("t5", num_layers=1)
    assert_generates_alike(emulated(), model, inputs=prompts(model, (130, 3, 70)), max_source_length=130)


def test_a_recurrent_state():
    sizes = {**SIZES, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    assert_generates_alike(emulated(), language_model("lfm2", sizes), batch_size=4)


def test_speech_with_its_language_found_or_given():
    sizes = {
        **SEQ2SEQ,
        "num_mel_bins": 4,
        "max_source_positions": 9,
        "decoder_layers": 1,
        "encoder_layers": 1,
    }
    model = language_model(
        "whisper", sizes, decoder_start_token_id=140, begin_suppress_tokens=[5, 2], pad_token_id=2
    )
    languages, tasks = {"<|en|>": 141, "<|fr|>": 142}, {"transcribe": 143, "translate": 144}
    vars(model.generation_config).update(lang_to_id=languages, task_to_id=tasks, no_timestamps_token_id=149)
    model.generation_config._from_model_config = False
    features = torch.randn(3, 4, 18)
    with emulated().build_generator(model, batch_size=2, max_length=16, candidates="all") as generator:
        for settings in ({}, {"language": "french", "task": "translate"}):
            expected = model.generate(features, max_new_tokens=6, **settings)
            assert generator.generate(features, max_new_tokens=6, **settings).tolist() == expected.tolist()
        with pytest.raises(ik.ModelError, match=r"\[4, 18\]"):
            generator.generate(features[..., :9])


def test_quantised_weights_and_an_automatic_split():
    model = language_model("llama")
    strategy = emulated(auto_split=True, num_ipus=2, scopes={"model.layers": {"quantize": "int8"}})
    with strategy.build_generator(model, batch_size=2, max_length=24) as generator:
        tokens = generator.generate(**prompts(model), max_new_tokens=10)
        model.load_state_dict(generator.session.state_dict())  # rounded
    assert tokens.tolist() == model.generate(**prompts(model), max_new_tokens=10).tolist()
    assert len(generator.session.quantization) == 14 and generator.device.num_ipus == 2


def test_fp16_halves_the_cache_and_keeps_the_logits():
    model, sizes = language_model("llama"), {"batch_size": 3, "max_length": 24}
    settings = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True, **prompts(model)}
    with emulated(enable_fp16=True).build_generator(model, **sizes, candidates="all") as generator:
        found, expected = generator.generate(**settings).scores, model.generate(**settings).scores
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
    entries = 2 * 2 * 3 * 2 * 24 * 4  # layers, keys and values, rows, heads, positions, width
    plan = emulated(enable_fp16=True).plan_generator(model, **sizes)
    assert plan.ipus[0].cache == 2 * entries and "takes 5 kB" in " ".join(str(plan).split())


def test_check_finds_a_cache_that_outgrows_the_ipu_without_any_weights():
    with torch.device("meta"):
        model = language_model("llama", head_dim=256, num_hidden_layers=1)
    (problem,) = emulated().check_generator(model, batch_size=128, max_length=2048)
    assert (
        problem.kind == "memory"
        and "cache takes 1,074 MB" in problem.fix
        and "micro_batch" not in problem.fix
    )


def test_the_bytes_of_a_step_depend_on_neither_the_context_nor_the_vocabulary(monkeypatch, tmp_path):
    sizes, step_io = [], emulator.PyStepIO

    def counting(inputs, outputs):
        sizes.append(sum(np.asarray(each).nbytes for each in (*inputs.values(), *outputs.values())))
        return step_io(inputs, outputs)

    monkeypatch.setattr(emulator, "PyStepIO", counting)
    for length, vocabulary in ((20, 101), (200, 3000)):
        model = language_model("gpt2", n_layer=1, vocab_size=vocabulary)
        with emulated(dump_dir=tmp_path).build_generator(model, max_length=length, chunk_size=8) as generator:
            generator.generate(prompts(model, [length - 5])["input_ids"], max_new_tokens=4, min_new_tokens=4)
    assert set(sizes) == {8 + 8 * 8 + 64 * 8 + 4}  # a row, a chunk, and 64 candidates with their total
    assert len(sizes) == (2 + 3) + (22 + 3)  # a step reads the chunk and one more token
    assert [json.loads(path.read_text())["num_ipus"] for path in tmp_path.glob("*/program.json")] == [1, 1]


def test_positions_must_be_encoded_alike_however_long_the_text():
    factors = {"short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0], "original_max_position_embeddings": 24}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    model = language_model("llama", num_hidden_layers=1, max_position_embeddings=96, rope_parameters=rope)
    assert_generates_alike(emulated(), model)
    (problem,) = emulated().check_generator(model, max_length=25)
    assert "original context" in problem.message


def test_a_branch_on_the_position_must_go_one_way_at_every_position():
    model = language_model("gpt2", n_layer=1)
    model.transformer.wpe.register_forward_hook(lambda _, ids, found: -found if ids[0].min() >= 24 else found)
    assert_generates_alike(emulated(), model)
    (problem,) = emulated().check_generator(model, max_length=25)
    assert problem.scope == "transformer.wpe" and "max_length" in problem.fix


def test_a_model_that_a_fixed_cache_would_get_wrong_is_refused():
    sizes = {"vocab_size": 150, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "window_size": 4}
    model = language_model("gpt_neo", sizes, attention_types=[[["local"], 1]], max_position_embeddings=32)
    (problem,) = emulated().check_generator(model, max_length=16)
    assert "fixed length" in problem.message


@pytest.mark.parametrize(
    ("strategy", "options", "words"),
    [
        ({"replicated_graph_count": 2}, {}, "one replica"),
        ({}, {"batch_size": 0}, "batch_size"),
        ({}, {"max_length": 40}, "32 positions"),
        ({"scopes": {"transformer.hh": {"ipu": 1}}}, {"max_length": 8}, "transformer.h"),
    ],
)
def test_mistakes_are_listed(strategy, options, words):
    model = language_model("gpt2", n_layer=1, n_positions=32).train()
    (problem,) = emulated(**strategy).check_generator(model, **options)
    assert problem.kind == "config" and words in str(problem) and model.transformer.drop.training


def test_only_a_model_that_generates_will_do():
    with pytest.raises(ik.ModelError, match="AutoModelForCausalLM"):
        emulated().build_generator(torch.nn.Linear(2, 2))
