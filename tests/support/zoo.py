"""Small random models of real architectures, and their comparison with eager PyTorch."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Callable

import pytest
import torch
from support.small_models import emulated
from torch import nn

from ipu_kit.capture.module.outputs import named_outputs

OLD_TORCH = torch.__version__ < "2.1"
ACCUMULATION = 5  # enough for three pipeline stages


@dataclass(frozen=True)
class Case:
    build: Callable  # () -> module
    inputs: Callable  # rows -> a tuple or a dict of fresh random tensors
    cuts: dict = field(default_factory=dict)  # scope: IPU

    def check(self, in_fp64=False):
        """`in_fp64` is for models in which eager fp32 is itself 1e-4 from exact, differently on each processor."""
        torch.manual_seed(0)
        model = without_dropout(self.build())
        options = {"micro_batch_size": 2, "accumulation_factor": ACCUMULATION}
        if self.cuts:
            options.update(
                enable_pipelining=True, scopes={scope: {"ipu": ipu} for scope, ipu in self.cuts.items()}
            )
        options["in_fp64"] = in_fp64
        # The example is unlike the data, so that a value frozen at capture shows.
        example = _map(_bland, self.inputs(2))
        assert_same_outputs(model, example, self.inputs(2 * ACCUMULATION), **options)
        assert_same_gradients(model, example, self.inputs(2 * ACCUMULATION), **options)


def _bland(tensor):
    return torch.ones_like(tensor) if not tensor.is_floating_point() else tensor


def _map(function, inputs):
    if isinstance(inputs, dict):
        return {name: function(value) for name, value in inputs.items()}
    return tuple(map(function, inputs))


def _call(function, inputs):
    inputs = _map(torch.clone, inputs)
    return function(**inputs) if isinstance(inputs, dict) else function(*inputs)


def _micro_batches(inputs, options):
    size = options.get("micro_batch_size")
    rows = len(next(iter(inputs.values() if isinstance(inputs, dict) else inputs))) if size else 0
    return (
        [_map(lambda x, at=at: x[at : at + size], inputs) for at in range(0, rows, size)]
        if size
        else [inputs]
    )


def without_dropout(model):
    for owner in [*model.modules(), *(m.config for m in model.modules() if hasattr(m, "config"))]:
        for name, value in list(vars(owner).items()):
            if isinstance(value, float) and (
                "drop" in name or (name == "p" and isinstance(owner, nn.Dropout))
            ):
                setattr(owner, name, 0.0)
    return model


def assert_near_exact(actual, eager, exact, atol, **options):
    """Within the larger of `atol` and twice eager's own error."""
    error = (
        float((eager.double() - exact).abs().max()) if eager is not exact and exact.is_floating_point() else 0
    )
    torch.testing.assert_close(
        actual, exact, atol=max(atol, 2 * error), check_dtype=eager is exact, **options
    )


def _doubled(inputs):
    return _map(lambda x: x.double() if x.is_floating_point() else x, inputs)


def _eager_outputs(reference, inputs, actual, options):
    batches = [named_outputs(_call(reference, batch)) for batch in _micro_batches(inputs, options)]
    assert list(actual) == list(batches[0])
    joined = {}
    for name, output in actual.items():
        parts = torch.stack([batch[name].detach() for batch in batches])
        joined[name] = (
            parts if output.dim() == parts.dim() else torch.cat(list(parts)) if batches[1:] else parts[0]
        )
    return joined


def assert_same_outputs(model, example, inputs, in_fp64=False, **options):
    with emulated(**options).build(model, example) as session:
        actual = _call(session.run, inputs)
    reference = copy.deepcopy(model).eval()
    eager = _eager_outputs(reference, inputs, actual, options)
    exact = _eager_outputs(reference.double(), _doubled(inputs), actual, options) if in_fp64 else eager
    for name, output in actual.items():
        assert_near_exact(output, eager[name], exact[name], atol=1e-4, rtol=1e-5, msg=_named(name))


def _named(name):
    return lambda text: f"{name}: {text}"


def spread_loss(output, target):
    """Gives each element of each float output a gradient of its own."""
    floats = [x for x in named_outputs(output).values() if x.is_floating_point()]
    return (
        sum((x * torch.linspace(-1, 2, x.numel()).reshape(x.shape).sin()).mean() for x in floats)
        * target.mean()
    )


def _with_gradients(reference, inputs, loss, options):
    if not reference.training:
        reference.train()
    batches = _micro_batches(inputs, options)
    # In torch 2.0, oneDNN's GELU gives a wrong gradient if its result is transposed, as Whisper's is.
    with torch.backends.mkldnn.flags(enabled=False) if OLD_TORCH else nullcontext():
        for batch in batches:
            (loss(_call(reference, batch), torch.ones(1)) / len(batches)).backward()
    return reference


def assert_same_gradients(model, example, inputs, loss=spread_loss, in_fp64=False, **options):
    """One update's gradients, within 1e-4 of each one's largest element, and the buffers after it."""
    exact = reference = _with_gradients(copy.deepcopy(model), inputs, loss, options)
    if in_fp64:
        exact = _with_gradients(copy.deepcopy(model).double(), _doubled(inputs), loss, options)

    # The momentum buffer after one step is the gradient, without the rounding of a weight update.
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.0, momentum=0.5)
    target = "weighting" if isinstance(example, dict) else None
    strategy = emulated(**options)
    with strategy.build(
        model, _with_target(example), loss=loss, target=target, optimizer=optimizer
    ) as session:
        _call(session.run, _with_target(inputs))
        session.sync()

    largest = max(float(p.grad.abs().max()) for p in reference.parameters() if p.grad is not None)
    for (name, parameter), twin, double in zip(
        model.named_parameters(), reference.parameters(), exact.parameters()
    ):
        actual, expected = optimizer.state.get(parameter, {}).get("momentum_buffer"), twin.grad
        actual, expected = (torch.zeros_like(twin) if x is None else x for x in (actual, expected))
        # A gradient that is zero in theory, such as a key bias's, is rounding noise on both sides.
        tolerance = 1e-4 * max(float(expected.abs().max()), 1e-2 * largest)
        truth = expected if double.grad is None else double.grad
        assert_near_exact(actual, expected, truth, atol=tolerance, rtol=0, msg=_named(name))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)


def _with_target(inputs):
    if isinstance(inputs, dict):
        return {**inputs, "weighting": torch.ones(len(next(iter(inputs.values()))))}
    return (*inputs, torch.ones(len(inputs[0])))


def floats(*shape):
    return lambda rows: (torch.randn(rows, *shape),)


def padding_mask(rows, length):
    return (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()


def tokens(rows, length=8, vocabulary=50):
    mask = padding_mask(rows, length)
    return {"input_ids": torch.randint(3, vocabulary, (rows, length)) * mask, "attention_mask": mask}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self._block(2, 4), self._block(4, 8)])
        self.bottom = self._block(8, 8)
        self.grow = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.up = nn.ModuleList([self._block(16, 8), self._block(8, 4)])
        self.head = nn.Conv2d(4, 1, 1)

    @staticmethod
    def _block(before, after):
        return nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)
        )

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.down[1](nn.functional.max_pool2d(fine, 2))
        x = self.bottom(nn.functional.max_pool2d(coarse, 2))
        x = nn.functional.interpolate(x, size=coarse.shape[2:], mode="bilinear", align_corners=True)
        x = self.grow(self.up[0](torch.cat([x, coarse], 1)))
        x = nn.functional.pad(x, [0, fine.size(3) - x.size(3), 0, fine.size(2) - x.size(2)])
        return self.head(self.up[1](torch.cat([x, fine], 1)))


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, 1, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.shortcut = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.body(x)
        out += self.shortcut(x)
        return out.relu_()


def resnet():
    stem = [nn.Conv2d(3, 4, 7, 2, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)]
    return nn.Sequential(*stem, Residual(4, 4, 1), Residual(4, 8, 2), *head)


class Recurrent(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.rnn = layer(5, 6, batch_first=True, **options)
        self.head = nn.Linear((options.get("proj_size") or 6) * (1 + options.get("bidirectional", 0)), 3)

    def forward(self, x):
        sequence, state = self.rnn(x)
        last = state[0] if isinstance(state, tuple) else state
        return self.head(sequence), last[-1]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, input_ids, attention_mask):
        return self.encoder(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, activation="gelu", norm_first=True)

    def forward(self, input_ids, attention_mask):
        x, padding = self.embed(input_ids).transpose(0, 1), attention_mask == 0
        causal = nn.Transformer.generate_square_subsequent_mask(len(x))
        masks = {"tgt_mask": causal, "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return self.transformer(x, x.flip(0), **masks).transpose(0, 1)


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(8, 4), nn.GRUCell(4, 4)

    def forward(self, nodes, edges):
        rows, count, width = nodes.shape
        sources, targets = (edges + count * torch.arange(rows)[:, None, None]).flatten(0, 1).unbind(1)
        nodes = nodes.flatten(0, 1)
        messages = self.message(torch.cat([nodes[sources], nodes[targets]], 1))
        totals = torch.zeros_like(nodes).index_add_(0, targets, messages)
        degrees = nodes.new_zeros(len(nodes)).scatter_add_(0, targets, torch.ones(len(targets)))
        return self.update(totals / degrees.clamp(min=1)[:, None], nodes).view(rows, count, width)


PLAIN = {
    "unet": Case(UNet, floats(2, 9, 9), {"bottom": 1}),
    "resnet": Case(resnet, floats(3, 24, 24), {"5": 1}),
    "lstm": Case(lambda: Recurrent(nn.LSTM, num_layers=2), floats(4, 5), {"head": 1}),
    "lstm_bidirectional": Case(lambda: Recurrent(nn.LSTM, bidirectional=True), floats(4, 5), {"head": 1}),
    "lstm_projected": Case(lambda: Recurrent(nn.LSTM, proj_size=2, bidirectional=True), floats(3, 5)),
    "gru": Case(lambda: Recurrent(nn.GRU, num_layers=2, bidirectional=True), floats(4, 5), {"head": 1}),
    "rnn": Case(lambda: Recurrent(nn.RNN, nonlinearity="relu", bias=False), floats(4, 5), {"head": 1}),
    "transformer_encoder": Case(Encoder, tokens, {"encoder.layers.1": 1}),
    "transformer": Case(Translator, tokens, {"transformer.decoder": 1}),
    "message_passing": Case(
        MessagePassing, lambda rows: (torch.randn(rows, 5, 4), torch.randint(5, (rows, 7, 2))), {"update": 1}
    ),
}


def from_config(name, since=None, **settings):
    def build():
        model_class = getattr(pytest.importorskip("transformers", minversion=since), name, None)
        if model_class is None:
            pytest.skip(f"this transformers has no {name}")
        return model_class(model_class.config_class(**settings))

    return build


def _pixels(size):
    return lambda rows: {"pixel_values": torch.randn(rows, 3, size, size)}


def _token_pairs(rows):
    return {**tokens(rows), "decoder_input_ids": torch.randint(3, 50, (rows, 5))}


WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VOCABULARY = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**WIDTHS, **VOCABULARY}
DECODER = {**TEXT, "num_key_value_heads": 1}
SEQ2SEQ = {
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in {"layers": 1, "ffn_dim": 32, "attention_heads": 2}.items()
    },
    **VOCABULARY,
    "d_model": 16,
    "decoder_start_token_id": 1,
}
TRANSFORMERS = {
    "bert": Case(from_config("BertForMaskedLM", **TEXT), tokens, {"bert.encoder.layer.1": 1, "cls": 0}),
    "roberta": Case(from_config("RobertaForSequenceClassification", **TEXT), tokens, {"classifier": 1}),
    "deberta": Case(
        from_config("DebertaV2Model", **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]), tokens
    ),
    "gpt2": Case(from_config("GPT2LMHeadModel", **TEXT), tokens, {"transformer.h.1": 1, "lm_head": 0}),
    "llama": Case(from_config("LlamaForCausalLM", **DECODER), tokens, {"model.layers.1": 1}),
    "llama_unmasked": Case(
        from_config("LlamaForCausalLM", **DECODER), lambda rows: {"input_ids": tokens(rows)["input_ids"]}
    ),
    "mistral": Case(
        from_config("MistralForSequenceClassification", **DECODER, sliding_window=3), tokens, {"score": 1}
    ),
    # Earlier releases pick each expert's tokens with `nonzero`.
    "mixtral": Case(
        from_config("MixtralModel", since="5", **DECODER, num_local_experts=4), tokens, {"layers.1": 1}
    ),
    "qwen3_next": Case(
        from_config(
            "Qwen3NextForCausalLM",
            **DECODER,
            **dict.fromkeys(("head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"), 8),
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "num_experts"), 4),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"), 2),
            layer_types=["linear_attention", "full_attention"],
            initializer_range=0.2,
        ),
        lambda rows: tokens(rows, length=70),  # two chunks of its delta rule
        {"model.layers.1": 1},
    ),
    "bloom": Case(from_config("BloomModel", vocab_size=50, hidden_size=16, n_head=2), tokens, {"h.1": 1}),
    "t5": Case(
        from_config(
            "T5ForConditionalGeneration",
            vocab_size=50,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=2,
            num_heads=2,
        ),
        _token_pairs,
        {"encoder.block.1": 1, "decoder": 0},
    ),
    "bart": Case(from_config("BartForConditionalGeneration", **SEQ2SEQ), _token_pairs),
    "whisper": Case(
        from_config("WhisperForConditionalGeneration", **SEQ2SEQ, num_mel_bins=4, max_source_positions=6),
        lambda rows: {
            "input_features": torch.randn(rows, 4, 12),
            "decoder_input_ids": tokens(rows)["input_ids"],
        },
        {"model.decoder": 1},
    ),
    "vit": Case(
        from_config("ViTForImageClassification", **WIDTHS, image_size=8, patch_size=4),
        _pixels(8),
        {"vit.**.1": 1},
    ),
    "resnet": Case(
        from_config("ResNetForImageClassification", embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1]),
        _pixels(32),
        {"resnet.encoder.stages.1": 1},
    ),
    "swin": Case(
        from_config(
            "SwinModel",
            image_size=16,
            patch_size=2,
            embed_dim=8,
            depths=[2, 1],
            num_heads=[2, 2],
            window_size=4,
        ),
        _pixels(16),
    ),
}
