"""Shrunken transformers models that read values, with `value_guards`, against eager PyTorch."""

import pytest
import torch
from support import zoo
from support.small_models import Forward, emulated

import ipu_kit as ik

transformers = pytest.importorskip("transformers", minversion="5")

BACKBONE = {"embedding_size": 4, "hidden_sizes": [4, 4, 8, 8], "depths": [1] * 4, "layer_type": "basic"}
DETECTOR = {
    **{
        key: size
        for key, size in zoo.SEQ2SEQ.items()
        if key.startswith(("encoder", "decoder")) and "token" not in key
    },
    "d_model": 16,
    "num_queries": 4,
    "num_labels": 3,
}


def _detr():
    backbone = transformers.ResNetConfig(**BACKBONE, out_indices=[4])
    return transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **DETECTOR))


def _rt_detr():
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**BACKBONE, out_indices=[2, 3, 4]),
        encoder_in_channels=[4, 8, 8],
        encoder_hidden_dim=16,
        decoder_in_channels=[16] * 3,
        **DETECTOR,
    )
    return transformers.RTDetrForObjectDetection(config)


@pytest.mark.parametrize("build", [_detr, _rt_detr])
def test_detector_trains(build):
    def forward(m, pixels):
        output = m.detector(pixels)
        return output.logits, output.pred_boxes

    torch.manual_seed(0)
    model = zoo.without_dropout(Forward(forward, detector=build()))
    zoo.assert_same_gradients(model, *[(torch.randn(2, 3, 64, 64),) for _ in range(2)], value_guards=True)


def _prompts():
    ids = torch.randint(2, 39, (2, 12))
    ids[:, 2], ids[:, 3:9] = 42, 40
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "pixel_values": torch.randn(48, 24),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 6, 4]]),
        "mm_token_type_ids": (ids == 40).int(),
    }


def test_qwen2_vl_infers_on_its_own_image_grids_alone():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        text_config={**zoo.DECODER, "num_hidden_layers": 1, "rope_parameters": rope},
        vision_config={"depth": 1, "num_heads": 2, "patch_size": 2, "embed_dim": 16, "hidden_size": 16},
        image_token_id=40,
        video_token_id=41,
        vision_start_token_id=42,
    )
    model, data = transformers.Qwen2VLForConditionalGeneration(config).eval(), _prompts()
    with emulated(value_guards=True).build(model, _prompts()) as session:
        torch.testing.assert_close(session.run(**data)["logits"], model(**data).logits, atol=1e-4, rtol=0)
        with pytest.raises(ik.ModelError, match=r"\[\[1, 4, 6\], \[1, 6, 4\]\] for the example"):
            session.run(**{**data, "image_grid_thw": data["image_grid_thw"].flip(0)})
