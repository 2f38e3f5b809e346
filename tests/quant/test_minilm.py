"""Sentence embeddings of a real model, quantised, against its own in fp32."""

import pytest
import torch

import ipu_kit as ik

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at a quarter past six.",
    "Add the flour slowly and keep stirring.",
    "Interest rates rose for the third month in a row.",
    "My laptop will not wake from sleep.",
    "A heron stood motionless in the shallows.",
    "Who wrote the score for that film?",
    "The patient reported mild chest pain after exercise.",
    "They won the final on penalties.",
    "Water expands when it freezes.",
    "Please cancel my subscription and refund the last payment.",
    "The treaty was signed after nine years of war.",
    "She plays the cello in a small orchestra.",
    "Heavy snow is expected in the mountains tonight.",
    "A binary search halves the range at every step.",
    "The tenant must give two months of notice.",
    "I did not enjoy the ending at all.",
    "Jupiter has more moons than any inner planet.",
    "How do I get to the railway station?",
    "Tomatoes need full sun and regular watering.",
    "The committee postponed its vote until spring.",
    "Our children start school next week.",
    "The bridge was closed for repairs.",
    "Thanks!",
    "He repaired the old clock with parts from two others.",
]


def sentence_embeddings(hidden, mask):
    return torch.nn.functional.normalize((hidden * mask.unsqueeze(2)).sum(dim=1))


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("setting", "least_cosine", "size"),
    [("int8", 0.998, 1 / 4), ({"bits": 4, "group_size": 64}, 0.92, 1 / 8)],
)
def test_embeddings_stay_close(setting, least_cosine, size):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained(NAME).eval()
    inputs = dict(
        transformers.AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
    )
    with torch.no_grad():
        expected = sentence_embeddings(model(**inputs).last_hidden_state, inputs["attention_mask"])

    strategy = ik.IpuStrategy(device="emulator", scopes={"encoder": {"quantize": setting}})
    with strategy.build(model, inputs) as session:
        ours = sentence_embeddings(session.run(**inputs)["last_hidden_state"], inputs["attention_mask"])
        layers = session.quantization
    cosine = (ours * expected).sum(dim=1).mean().item()
    share = sum(layer.bytes_after for layer in layers) / sum(layer.bytes_before for layer in layers)
    print(f"\n{setting}: mean cosine {cosine:.4f}, bytes {share:.3f} of fp32")
    assert len(layers) == 6 * 6
    assert least_cosine <= cosine < 1
    assert share == pytest.approx(size, abs=0.02)
