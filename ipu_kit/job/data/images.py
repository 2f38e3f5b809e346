"""Image folders: one subfolder for each class, or images with no labels, read by Pillow as they are needed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.job.data.tables import folded
from ipu_kit.job.user_code import optional_module

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


class ImageFolder:
    def __init__(self, key: str, path: Path) -> None:
        self.key, self.path = key, path
        found = (file.relative_to(path) for top in path.iterdir() for file in [top, *_inside(top)])
        visible = [file for file in found if not any(part.startswith((".", "__")) for part in file.parts)]
        self.files = sorted(file for file in visible if file.suffix.lower() in _SUFFIXES)
        self.other_files = sum((path / file).is_file() for file in set(visible) - set(self.files))
        self.classes = sorted({file.parts[0] for file in self.files if len(file.parts) > 1}, key=folded)
        loose = [file for file in self.files if len(file.parts) == 1]
        if not self.files:
            raise ConfigError(
                f"{key}: the folder {path} holds no images. For a table or arrays, name the file."
            )
        if loose and self.classes:
            raise ConfigError(f"{key}: {path / loose[0]} is in no class's subfolder. Move it into one.")


def _inside(path: Path) -> list[Path]:
    return list(path.rglob("*")) if path.is_dir() else []


class Images:
    """A Dataset. `prepare` turns an RGB image into the array `name`."""

    def __init__(
        self, folder: ImageFolder, classes: Sequence[str], name: str, prepare: Callable[[Any], np.ndarray]
    ) -> None:
        self._folder, self._name, self._prepare = folder, name, prepare
        self._numbers = {folded(label): position for position, label in enumerate(classes)}
        self._numbers.update({label: position for position, label in enumerate(classes)})
        for label in folder.classes:
            if folded(label) not in self._numbers:
                raise ConfigError(
                    f"{folder.key}: the subfolder {label!r} is not one of the classes {', '.join(classes[:20])}."
                    f"{near_matches(label, classes)} Rename it, or list all classes in data.labels."
                )

    def _class_of(self, label: str) -> int:
        return self._numbers[label if label in self._numbers else folded(label)]

    def __len__(self) -> int:
        return len(self._folder.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        key, file = self._folder.key, self._folder.files[index]
        pillow, operations = (optional_module(name, key, "data") for name in ("PIL.Image", "PIL.ImageOps"))
        try:
            with pillow.open(self._folder.path / file) as stored:
                image = operations.exif_transpose(stored)
                if image.mode.startswith("I;16"):  # `convert` would clip these to white.
                    image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGB")
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ConfigError(f"{key}: cannot read {self._folder.path / file}: {error}. Remove it.") from None
        labels = {"labels": self._class_of(file.parts[0])} if self._folder.classes else {}
        return {self._name: self._prepare(image), **labels}


def scaled(size: Sequence[int] | None, image: Any) -> np.ndarray:
    """[3, height, width], from 0 to 1."""
    if size:
        image = image.resize((size[-1], size[0]), resample=2)  # bilinear
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 255


def processed(processor: Any, image: Any) -> np.ndarray:
    return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0])
