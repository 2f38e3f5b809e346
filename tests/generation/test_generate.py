"""The settings of `generate` and the step-wise interface, against transformers' own results."""

import numpy as np
import pytest
import torch
from support.language_models import language_model, prompts, word_tokenizer
from support.small_models import emulated

import ipu_kit as ik
from ipu_kit.generation import processors
from ipu_kit.generation.text import settled

ENDS = {"eos_token_id": list(range(100, 115))}  # so that rows end at different times


@pytest.fixture(scope="module")
def pair():
    model = language_model("gpt2")
    with emulated().build_generator(
        model, batch_size=4, max_length=32, tokenizer=word_tokenizer()
    ) as generator:
        yield model, generator


def assert_same(model, generator, inputs=None, **settings):
    results = []
    for each in (generator, model):
        torch.manual_seed(5)
        results.append(
            each.generate(**(inputs or prompts(model)), **{"max_new_tokens": 8, **settings}).tolist()
        )
    assert results[0] == results[1]


SETTINGS = [
    ENDS,
    {"max_new_tokens": None, "max_length": 15},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 4, **ENDS},
    {"forced_eos_token_id": 77, "suppress_tokens": list(range(40)), "begin_suppress_tokens": list(range(60))},
    {"bad_words_ids": [[token] for token in range(3, 50)] + [[token, token] for token in range(50, 150)]},
    {"do_sample": True, "temperature": 2.0, "top_p": 0.9, **ENDS},
    {"do_sample": True, "top_k": 9, "min_p": 0.05, "temperature": 1.5},
    {"num_beams": 3, "num_return_sequences": 2, **ENDS},
    {"num_beams": 2, "length_penalty": 2.0, "early_stopping": "never", "no_repeat_ngram_size": 2, **ENDS},
    {"num_beams": 4, "early_stopping": True, "length_penalty": 0.5, "eos_token_id": list(range(100, 110))},
]


@pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning")
@pytest.mark.parametrize("library", ["transformers", "none"])
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "+".join(settings))
def test_settings_give_transformers_tokens_from_one_executable(pair, settings, library, monkeypatch):
    if library == "none":
        monkeypatch.setattr(processors, "_library", lambda: None)
    assert_same(*pair, **settings)


def test_rows_beyond_the_batch_refill_it_and_stream_in_order(pair):
    model, generator = pair
    inputs, seen = prompts(model, (9, 1, 4, 12, 2, 7, 3)), []
    streamer = type("Streamer", (), {"put": seen.append, "end": lambda _: seen.append(None)})()
    expected = model.generate(**inputs, max_new_tokens=12, **ENDS)
    assert (
        generator.generate(**inputs, max_new_tokens=12, streamer=streamer, **ENDS).tolist()
        == expected.tolist()
    )
    assert seen.pop() is None and torch.column_stack(seen).tolist() == expected.tolist()
    rows = [row[mask > 0].tolist() for row, mask in zip(*inputs.values())]
    assert generator.generate(rows, max_new_tokens=12, **ENDS).tolist() == expected.tolist()
    assert isinstance(generator.generate(np.array(rows[:1]), max_new_tokens=1), np.ndarray)


def test_beams_of_an_encoder_decoder_with_their_scores():
    model = language_model("bart", encoder_layers=1, decoder_layers=1, forced_eos_token_id=None)
    settings = {
        "num_beams": 3,
        "max_new_tokens": 7,
        "return_dict_in_generate": True,
        **prompts(model),
        **ENDS,
    }
    settings.update(decoder_input_ids=torch.tensor([[5, 6], [7, 8], [9, 3]]), encoder_no_repeat_ngram_size=1)
    expected = model.generate(**settings, output_scores=True)
    with emulated().build_generator(model, batch_size=7, max_length=16) as generator:
        found = generator.generate(**settings)
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(found.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=0)


def test_settings_that_need_all_logits_compile_once_more():
    model = language_model("gpt2", n_layer=1)
    with emulated().build_generator(model, batch_size=3, max_length=24, candidates=4) as generator:
        with pytest.warns(ik.IpuKitWarning, match="candidates=.all."):  # found in the middle of the text
            assert_same(model, generator, no_repeat_ngram_size=1, suppress_tokens=list(range(3, 60)))
        session = generator.session
        assert_same(model, generator, do_sample=True, top_k=0, typical_p=0.8)
        assert_same(model, generator, prompts(model, [5]), do_sample=True, num_return_sequences=3)
        assert_same(model, generator, logits_processor=[lambda _, scores: -scores])
        assert_same(model, generator, prefix_allowed_tokens_fn=lambda row, _: [10 + row, 20], num_beams=2)
        assert generator.session is session


def alone(model, prompt, count, **settings):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, **settings)
    return tokens[0, len(prompt) :].tolist()


def test_requests_come_and_go_without_touching_each_other(pair):
    model, generator = pair

    def fails(ids, scores):
        raise KeyError("mine")

    long = generator.submit([5, 6, 7], max_new_tokens=25)
    dropped = generator.submit([8] * 9, max_new_tokens=20)
    broken = generator.submit([9], stopping_criteria=[fails])
    short = [generator.submit([10 + n] * (1 + 3 * n), max_new_tokens=3) for n in range(4)]
    beams = generator.submit([4, 5], num_beams=2, max_new_tokens=4)
    unseen = generator.submit([3])
    unseen.cancel()
    ended = []
    for step in range(100):
        if step == 2:
            dropped.cancel()
            generator.session.detach()
        ended += [request for request in generator.step() if request.done]
    assert generator.idle and len(ended) == 9 and ended[-1] is long
    assert (dropped.finish_reason, broken.finish_reason, long.finish_reason) == (
        "cancelled",
        "error",
        "length",
    )
    assert isinstance(broken.error, KeyError) and unseen.tokens == []
    assert long.tokens == alone(model, [5, 6, 7], 25) and beams.tokens == alone(model, [4, 5], 4, num_beams=2)
    assert [each.tokens for each in short] == [alone(model, each.prompts[0], 3) for each in short]


def test_a_seed_makes_a_request_independent_of_the_others(pair):
    generator, settings = pair[1], {"do_sample": True, "temperature": 3.0, "max_new_tokens": 6}
    requests = [generator.submit([5], seed=seed, **settings) for seed in (1, 2, 1)]
    while not generator.idle:
        generator.step()
    assert requests[0].tokens == requests[2].tokens != requests[1].tokens


def test_step_reports_what_ended_during_a_generate(pair):
    generator = pair[1]
    request = generator.submit([5], max_new_tokens=1)
    generator.generate([[6]], max_new_tokens=3)
    assert not generator.idle and generator.step() == [request] and generator.idle


def test_text_chats_and_stop_strings(pair):
    (model, generator), tokenizer = pair, word_tokenizer()
    words = [f" w{token}" for token in alone(model, [5, 6], 6)]
    assert list(generator.stream("w5 w6", max_new_tokens=6)) == words
    text, stop = "".join(words), f"{words[2][1:]} w"
    assert "".join(generator.stream("w5 w6", stop_strings=stop)) == text[: text.index(stop)]
    chat = [{"role": "user", "content": "w4 w5"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert generator.tokenizer.encode_chat(chat) == expected
    assert [settled(text, ["ab"], is_final=False) for text in ("xa", "x\ufffd", "xac")] == ["x", "x", "xac"]


def test_nan_in_one_row_ends_that_request_alone():
    model = language_model("llama", num_hidden_layers=1)
    model.model.embed_tokens.weight.data[149] = torch.nan
    with emulated().build_generator(model, batch_size=2, max_length=16) as generator:
        good, bad = (
            generator.submit([5, 6], max_new_tokens=8),
            generator.submit([7, 8, 149], max_new_tokens=3),
        )
        after = generator.submit([9], max_new_tokens=3)
        while not generator.idle:
            generator.step()
    assert "NaN" in str(bad.error)
    assert (good.tokens, after.tokens) == (alone(model, [5, 6], 8), alone(model, [9], 3))
    with pytest.raises(ik.DeviceError, match="closed"):
        generator.generate([[5]])


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ([5] * 30, {"max_new_tokens": 3}, "33 positions"),
        ([5] * 32, {}, "larger max_length"),
        ([], {}, "no token"),
        ([150], {}, "0 to 149"),
        ([0.5], {}, "token ids"),
        ([5], {"max_new_token": 3}, "max_new_tokens"),
        ([5], {"temperature": -1}, "temperature"),
        ([5], {"num_beams": 5}, "batch_size of at least 5"),
        ([5], {"penalty_alpha": 0.6}, "penalty_alpha"),
        ([5], {"forced_eos_token_id": 500}, "0 to 149"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_queued(pair, prompt, settings, words):
    with pytest.raises(ik.IpuKitError, match=words):
        pair[1].submit(prompt, **settings)
    assert pair[1].idle
