"""Convert HDR and wide-gamut colour to sRGB, for files that give their colour space as ITU-T H.273 codes.

FFmpeg's scaler can do this too, but takes seconds to initialise for each clip, and either clips the highlights or dims
the whole image. So the curves of ITU-R BT.2100 fill a lookup table here, and Pillow applies it.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import ImageFilter

UNSPECIFIED, LINEAR, SRGB, PQ, HLG = 2, 8, 13, 16, 18  # H.273 codes
_BT709 = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_BT2020 = ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046))
_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_WIDE_GAMUTS = {9: _BT2020, 11: _P3, 12: _P3}
_D65 = (0.3127, 0.329)
_REFERENCE_WHITE = 203  # cd/m², by ITU-R BT.2408
_KNEE = 0.8  # as a fraction of reference white; brighter values are compressed into the remaining range
_LUT_SIZE = 52  # every fifth 8-bit level is exact


class ColourSpace(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)

    @property
    def is_standard(self) -> bool:
        """Whether it is so close to sRGB that viewers do not convert it."""
        return not self.is_hdr and self.transfer != LINEAR and self.primaries not in _WIDE_GAMUTS


@cache
def make_srgb_lut(colour_space: ColourSpace) -> ImageFilter.Color3DLUT:
    """Build the filter with which `Image.filter` converts `colour_space` to sRGB."""
    levels = np.linspace(0, 1, _LUT_SIZE)
    signal = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], -1)  # red changes fastest
    to_xyz = _make_xyz_matrix(_WIDE_GAMUTS.get(colour_space.primaries, _BT709))
    to_bt709 = np.linalg.solve(_make_xyz_matrix(_BT709), to_xyz)
    light = _decode_transfer(signal, colour_space.transfer, to_xyz[1]) @ to_bt709.T
    if colour_space.is_hdr:
        excess = (light - _KNEE).clip(min=0) / (1 - _KNEE)
        light = light.clip(max=_KNEE) + (1 - _KNEE) * excess / (1 + excess)
    return ImageFilter.Color3DLUT(_LUT_SIZE, encode_srgb(light).astype(np.float32))


def encode_srgb(light: np.ndarray) -> np.ndarray:
    """Apply sRGB's transfer function to linear `light`.

    >>> encode_srgb(np.array([0, 0.214, 2])).round(2).tolist()
    [0.0, 0.5, 1.0]
    """
    light = light.clip(0, 1)
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _decode_transfer(signal: np.ndarray, transfer: int, luminance_weights: np.ndarray) -> np.ndarray:
    """Convert `signal` [..., 3] to linear display light, in which 1 is reference white."""
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return nits / _REFERENCE_WHITE
    if transfer == HLG:  # on the reference display, of 1,000 cd/m²
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return 1000 * scene * (scene @ luminance_weights)[..., None] ** 0.2 / _REFERENCE_WHITE
    if transfer == LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _make_xyz_matrix(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    """Build the matrix from linear RGB in `primaries` to CIE XYZ.

    >>> _make_xyz_matrix(_BT2020)[1].round(4).tolist()
    [0.2627, 0.678, 0.0593]
    """
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])
