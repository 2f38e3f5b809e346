"""Short reviews for minilm_sentiment.yaml. They are model-written and model-labelled: a demo, not a benchmark."""

from __future__ import annotations

import numpy as np
from transformers import AutoTokenizer

# Each line is a good review and a bad one of the same thing.
REVIEWS = """
The soup was rich and warming. | The soup was thin and cold.
I loved every minute of this film. | I wanted to leave after ten minutes.
The battery easily lasts all week. | The battery dies before lunch.
Friendly staff and a spotless room. | Rude staff and a filthy room.
A gripping story with a perfect ending. | A dull story with a silly ending.
It arrived early and works well. | It arrived late and broken.
These boots are wonderfully comfortable. | These boots gave me terrible blisters.
The best coffee I have had in years. | The worst coffee I have had in years.
Support solved my problem at once. | Support ignored my messages for weeks.
The singer was brilliant tonight. | The singer was dreadful tonight.
Great value for the money. | A complete waste of money.
The screen is bright and sharp. | The screen is dim and blurry.
A smooth and pleasant flight. | A cramped and miserable flight.
The instructions were clear and helpful. | The instructions were confusing and wrong.
Our guide was charming and well informed. | Our guide was bored and clueless.
The bread is fresh and delicious. | The bread is stale and tasteless.
This app is fast and reliable. | This app is slow and keeps crashing.
I would happily buy it again. | I regret ever buying it.
The garden is beautiful and calm. | The garden is ugly and noisy.
A clever game that is great fun. | A tedious game that is full of bugs.
The mechanic did an excellent job. | The mechanic made everything worse.
Lovely fabric and a perfect fit. | Cheap fabric and an awful fit.
The course was inspiring. | The course was pointless.
We had a fantastic weekend here. | We had a horrible weekend here.
The sound is superb. | The sound is harsh and tinny.
A sturdy table, beautifully made. | A flimsy table, badly made.
The actors are all outstanding. | The actors are all wooden.
My children adore this book. | My children hate this book.
The service was quick and polite. | The service was slow and careless.
It exceeded all my hopes. | It was a huge disappointment.
The pool was warm and clean. | The pool was freezing and dirty.
A delightful little museum. | A depressing little museum.
The camera takes stunning pictures. | The camera takes grainy pictures.
Setting it up was a joy. | Setting it up was a nightmare.
The pizza was crisp and tasty. | The pizza was soggy and bland.
I highly recommend this dentist. | Stay away from this dentist.
The jokes are hilarious. | The jokes are painfully bad.
The tent kept us dry and cosy. | The tent leaked and fell apart.
An honest seller and a fair price. | A dishonest seller and an absurd price.
The update made it much better. | The update ruined it.
"""


def build(tokenizer: str, length: int) -> dict[str, dict[str, np.ndarray]]:
    pairs = [line.split(" | ") for line in REVIEWS.strip().splitlines()]
    encode = AutoTokenizer.from_pretrained(tokenizer)

    def split(chosen: list[list[str]]) -> dict[str, np.ndarray]:
        texts = [text for pair in chosen for text in pair]
        tokens = encode(texts, padding="max_length", truncation=True, max_length=length, return_tensors="np")
        labels = np.tile([1, 0], len(chosen))
        return {
            "input_ids": tokens["input_ids"],
            "attention_mask": tokens["attention_mask"],
            "labels": labels,
        }

    return {"train": split(pairs[:32]), "eval": split(pairs[32:])}
