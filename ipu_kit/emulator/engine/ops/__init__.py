"""The operators, by family. Importing a family registers its definitions."""

from ipu_kit.emulator.engine.ops import (  # noqa: F401
    activations,
    arithmetic,
    batch_norm,
    constants,
    control,
    convolution,
    dynamic,
    indexing,
    losses,
    matmul,
    normalization,
    pooling,
    random,
    recurrent,
    reductions,
    resize,
    shapes,
    slicing,
)
