"""Fourier transforms, as products with a constant matrix. The last axis holds real and imaginary parts."""

from __future__ import annotations

import numpy as np

from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.lowering.rules import Site, number, rule
from ipu_kit.graph.lowering.value import Value

_LONGEST = 4096  # whose matrix takes 256 MB


@rule("DFT", note=f"length fixed, at most {_LONGEST}")
def dft(
    site: Site,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = x.axis((-2 if site.opset >= 20 else 1) if axis is None else number(axis, "axis"))
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    y = _transform(x.move_axis(along, -2), number(length or usual, "length"), inverse, onesided)
    return y.move_axis(-2, along)


def _transform(x: Value, length: int, inverse: int, onesided: int) -> Value:
    if length > _LONGEST:
        raise Unsupported(f"Its length is {length}; at most {_LONGEST} is supported.", kind="memory")
    x = x.slice(-2, 0, length)
    count, parts = x.shape[-2:]
    # The transform of each real and each imaginary unit input is one row of the matrix.
    units = (np.eye(count)[:, None] * np.array([1, 1j])[:parts, None]).reshape(count * parts, count)
    if inverse and onesided:
        matrix = np.fft.irfft(units, length)[..., None]
    else:
        spectra = (np.fft.ifft if inverse else np.fft.fft)(units, length)[
            :, : length // 2 + 1 if onesided else length
        ]
        matrix = np.stack([spectra.real, spectra.imag], -1)
    y = x.reshape([-1, count * parts]) @ matrix.reshape(count * parts, -1)
    return y.reshape([*x.shape[:-2], *matrix.shape[1:]])


@rule("STFT", note=f"step and length fixed, at most {_LONGEST}")
def stft(
    site: Site,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = signal if signal.rank == 3 else signal.unsqueeze(-1)  # torch leaves the last axis out
    size = number(length or (window.size if window else signal.shape[1]), "frame length")
    starts = np.arange(0, signal.shape[1] - size + 1, number(step, "frame step"))
    frames = signal.take(1, starts[:, None] + np.arange(size))
    return _transform(frames * window.unsqueeze(-1) if window else frames, size, 0, onesided)
