"""A digit classifier around a mixture of experts, and its loss."""

from torch import nn
from torch.nn import functional

from ipu_kit.parallel import MixtureOfExperts


class Classifier(nn.Module):
    def __init__(self, width=32, experts=4, top_k=2, capacity_factor=1.5, ipus=None):
        super().__init__()
        self.embed = nn.Linear(64, width)
        members = [
            nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            for _ in range(experts)
        ]
        self.moe = MixtureOfExperts(width, members, top_k=top_k, capacity_factor=capacity_factor, ipus=ipus)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        x = self.embed(images.flatten(1))
        mixed, balance_loss, dropped = self.moe(x)
        return {"logits": self.head(x + mixed), "balance_loss": balance_loss, "dropped": dropped}


def balanced_loss(weight=0.01):
    def loss(output, labels):
        return functional.cross_entropy(output["logits"], labels) + weight * output["balance_loss"]

    return loss
