"""Models for 8 x 8 images of digits. They are plain PyTorch: the job files place them on IPUs."""

from torch import Tensor, nn


class Cnn(nn.Module):
    def __init__(self, width: int = 16, dropout: float = 0.25) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            self._block(1, width, nn.Identity()),
            self._block(width, 2 * width, nn.MaxPool2d(2)),
            self._block(2 * width, 4 * width, nn.MaxPool2d(2)),
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(16 * width, 10)

    @staticmethod
    def _block(before: int, after: int, pool: nn.Module) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(), pool
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(self.blocks(images).flatten(1)))


class Mlp(nn.Module):
    def __init__(self, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.embed = nn.Linear(64, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.embed(images.flatten(1))
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return self.head(hidden)
