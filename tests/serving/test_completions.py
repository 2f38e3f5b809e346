"""Against tokens that transformers generated, recorded beside the bundle."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from support.servers import answer, held, serving
from support.small_models import emulated

from ipu_kit.capture.bundle import Bundle

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai package calls completions

FIXTURE = Path(__file__).parents[1] / "data" / "generator-bundle-format-1"
RECORDED = json.loads(FIXTURE.with_suffix(".json").read_text())
IDS, MASK = (np.array(RECORDED["inputs"][name]) for name in ("input_ids", "attention_mask"))
PROMPTS = [row[kept == 1].tolist() for row, kept in zip(IDS, MASK)]
NEW = [row[IDS.shape[1] :] for row in RECORDED["cases"][0]["tokens"]]
COUNT = len(NEW[0])


def words(tokens):
    return "".join(f" w{token}" for token in tokens)


@pytest.fixture(scope="module")
def generator():
    with emulated().build_generator(Bundle(FIXTURE), batch_size=2, chunk_size=4, candidates="all") as built:
        yield built


@pytest.fixture
def client(generator):
    with serving(generator, limits={"max_queue": 8}) as started:
        yield started


@pytest.fixture
def complete(client):
    create = client.openai().completions.create
    return lambda prompt=PROMPTS[0], **options: create(
        model="m", prompt=prompt, **{"max_tokens": COUNT, **options}
    )


def test_more_clients_than_rows_each_get_their_own_text(complete):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda ids: complete(words(ids), temperature=0), PROMPTS * 2))
    assert [result.choices[0].text for result in results] == [words(new) for new in NEW * 2]
    first = results[0]
    assert (first.object, first.choices[0].finish_reason) == ("text_completion", "length")
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(PROMPTS[0]), COUNT)


def test_several_prompts_stream_with_their_usage(complete):
    *chunks, last = complete(PROMPTS, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    for index, new in enumerate(NEW):
        own = [choice for choice in choices if choice.index == index]
        assert [choice.text for choice in own] == [words([token]) for token in new]
        assert [choice.finish_reason for choice in own] == [None] * (COUNT - 1) + ["length"]
    assert last.usage.total_tokens == sum(map(len, PROMPTS + NEW))


def test_a_chat_goes_through_the_template(client):
    create, chat = client.openai().chat.completions.create, RECORDED["chat"]
    message = create(model="m", messages=chat, max_completion_tokens=5).choices[0].message
    assert (message.role, message.content.strip()) == ("assistant", RECORDED["answer"])
    in_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
    deltas = [
        chunk.choices[0].delta for chunk in create(model="m", messages=in_parts, max_tokens=5, stream=True)
    ]
    assert (
        deltas[0].role == "assistant" and "".join(delta.content or "" for delta in deltas) == message.content
    )
    unlimited = create(model="m", messages=chat, logit_bias={"2": -100})
    assert unlimited.usage.total_tokens == 24


def test_stop_echo_bias_and_seed(complete):
    (choice,) = complete(stop=f"w{NEW[0][1]}", echo=True).choices
    assert (choice.text.split(), choice.finish_reason) == (words(PROMPTS[0] + NEW[0][:1]).split(), "stop")
    assert complete(logit_bias={"7": 100}).choices[0].text == words([7] * COUNT)
    # The two lead by far, and each use of one costs it more than the model's scores differ.
    biased = complete(logit_bias={"7": 100, "8": 100}, max_tokens=12, frequency_penalty=2).choices[0].text
    assert set(biased.split()) == {"w7", "w8"}
    first, again = ([c.text for c in complete(temperature=2, seed=5, n=3).choices] for _ in range(2))
    assert first == again and len(set(first)) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": "w5 " * 24}, "has 24 tokens"),
        ({"prompt": "w5 " * 10_000}, "30000 characters"),
        ({"prompt": ""}, "no token"),
        ({"prompt": [150]}, "0 to 149"),
        ({"prompt": ["w5", [5]]}, "a list of either"),
        ({"prompt": []}, "0 items"),
        ({"max_tokens": 24}, "at most"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"logprobs": 0}, "logprobs"),
        ({"logit_bias": {"150": 1}}, "below 150"),
        ({"stop": [""]}, "stop"),
        ({"n": 11}, "queue holds 10"),
        ({"extra_body": {"temprature": 1}}, "Did you mean 'temperature'"),
    ],
)
def test_a_bad_request_is_a_400_even_if_it_streams(complete, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        complete(**options, stream=True)


def test_other_models_and_embeddings_are_refused(client):
    with pytest.raises(openai.NotFoundError, match="has 'm'"):
        client.openai().completions.create(model="other", prompt="w5")
    with pytest.raises(openai.BadRequestError, match="no embeddings"):
        client.openai().embeddings.create(model="m", input="w5")


@pytest.mark.parametrize("stream", [False, True])
def test_an_abandoned_request_gives_its_row_up(client, generator, stream):
    with held(generator, "step"):
        gone = client.send("/v1/completions", {"prompt": [5], "max_tokens": 20, "n": 2, "stream": stream})
        client.await_pending(2)
        kept = client.send("/v1/completions", {"prompt": PROMPTS[1], "max_tokens": COUNT})
        client.await_pending(3)
        gone.close()
        client.await_pending(1)
    assert answer(kept)[1]["choices"][0]["text"] == words(NEW[1])
    assert client.metric("ipu_kit_step_seconds_count") < 20


def test_a_drain_lets_a_stream_end(client, generator, complete):
    with held(generator, "step"):
        stream = complete(stream=True)
        client.server.stop()
    assert "".join(chunk.choices[0].text for chunk in stream) == words(NEW[0])


def test_tritonclient_generates_from_text_or_from_tokens(client):
    options = {"parameters": {"max_new_tokens": COUNT}}
    found = client.infer({"text_input": np.array([words(ids) for ids in PROMPTS], object)}, **options)
    assert [text.decode() for text in found["text_output"]] == [words(new) for new in NEW]
    assert client.infer({"input_ids": IDS, "attention_mask": MASK}, **options)["output_ids"].tolist() == NEW


def test_no_request_starts_a_compile():
    generator = emulated().build_generator(Bundle(FIXTURE), batch_size=1, candidates=4)
    with generator, serving(generator) as client:
        status, body = client.call("/v1/completions", {"prompt": "w5", "temperature": 1})
        assert status == 400 and "generate.candidates=all" in body["error"]["message"]
        assert client.call("/v1/completions", {"prompt": "w5", "top_k": 2})[0] == 200
