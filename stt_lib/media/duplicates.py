"""Recognise files that show one image: equal pixels, a re-saved copy, RAW + JPEG, and the halves of a Live Photo."""

import re
import struct
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from PIL import Image

from stt_lib.media.decoders import RAW_SUFFIXES
from stt_lib.media.images import Inspection, inspect_file
from stt_lib.types import Item

FINGERPRINT_BYTES = 48
_SIGNATURE_SIDE = 16
_SIGNATURE_HEADER = struct.Struct(f"<{FINGERPRINT_BYTES}sff")
_RENDERED_SUFFIXES = frozenset(".jpg .jpeg .jpe .heic .heif .hif .jxl".split())
_MAX_LIVE_PHOTO_SECONDS = 6
_MAX_FINGERPRINT_DISTANCE = 12  # levels of 255, in any channel of any of its pixels
_MIN_EDGE_CORRELATION = 0.7
_MAX_COLOUR_DISTANCE = 0.5


class Signature(NamedTuple):
    """What is stored of a file's appearance, so that files are compared without being decoded."""

    fingerprint: bytes
    """The (middle) frame as 4 x 4 RGB pixels."""
    aspect_ratio: float
    duration: float
    frames: np.ndarray
    """[frames, 16, 16, 3] in uint8."""


def encode_signature(inspection: Inspection) -> bytes:
    frames = [frame.resize((_SIGNATURE_SIDE,) * 2, Image.Resampling.BILINEAR) for frame in inspection.frames]
    fingerprint = frames[len(frames) // 2].resize((4, 4), Image.Resampling.BILINEAR).tobytes()
    width, height = inspection.frames[0].size
    header = _SIGNATURE_HEADER.pack(fingerprint, width / height, inspection.duration)
    return header + b"".join(frame.tobytes() for frame in frames)


def _decode_signature(data: bytes) -> Signature:
    frames = np.frombuffer(data, np.uint8, offset=_SIGNATURE_HEADER.size)
    fingerprint, aspect_ratio, duration = _SIGNATURE_HEADER.unpack_from(data)
    return Signature(fingerprint, aspect_ratio, duration, frames.reshape(-1, _SIGNATURE_SIDE, _SIGNATURE_SIDE, 3))


def stack_fingerprints(signatures: Sequence[bytes]) -> np.ndarray:
    """Return [N, FINGERPRINT_BYTES] in uint8. An empty signature gives zeros."""
    data = b"".join(signature[:FINGERPRINT_BYTES].ljust(FINGERPRINT_BYTES, b"\0") for signature in signatures)
    return np.frombuffer(data, np.uint8).reshape(-1, FINGERPRINT_BYTES)


def find_possible_duplicates(signatures: Mapping[str, bytes]) -> list[str]:
    """Return the keys of the files that may have the same pixels as another.

    Equal pixels do not imply equal fingerprints, since a JPEG is scaled while it is decoded.
    """
    from scipy.spatial import KDTree

    fingerprints = stack_fingerprints(list(signatures.values()))
    distances, _ = KDTree(fingerprints).query(fingerprints, k=[2], p=np.inf, distance_upper_bound=8)
    return list(compress(signatures, np.isfinite(distances[:, 0])))


def find_similar_fingerprints(signature: bytes, fingerprints: np.ndarray) -> list[int]:
    """Return the rows of `fingerprints` that may belong to re-saved copies of the file with `signature`."""
    differences = np.abs(fingerprints - stack_fingerprints([signature]).astype(np.int16))
    return np.flatnonzero(differences.max(1) <= _MAX_FINGERPRINT_DISTANCE).tolist()


def find_neighbours(queries: np.ndarray, fingerprints: np.ndarray) -> list[list[int]]:
    """As `find_similar_fingerprints` for each of the fingerprints `queries`, without a pass over all for each."""
    from scipy.spatial import KDTree

    return list(KDTree(fingerprints).query_ball_point(queries, _MAX_FINGERPRINT_DISTANCE, p=np.inf))


def may_be_resaved_copy(*signatures: bytes) -> bool:
    if not all(signatures):
        return False
    first, second = map(_decode_signature, signatures)
    if first.frames.shape != second.frames.shape or abs(first.duration - second.duration) > 0.25:
        return False
    return bool(np.abs(first.frames.astype(int) - second.frames).mean() <= 8)


def is_resaved_copy(first: Item, second: Item) -> bool:
    """Whether two files differ only by scaling and compression. A change of colour or of one detail is an edit."""
    inspections = [inspect_file(file.path, side=512) for file in (first, second)]
    if not first.is_clip and any(inspection.is_multi_frame for inspection in inspections):
        return False
    return all(map(_are_frames_equivalent, inspections[0].frames, inspections[1].frames, strict=True))


def _are_frames_equivalent(first: Image.Image, second: Image.Image) -> bool:
    if abs(first.width * second.height - second.width * first.height) > 3 * max(*first.size, *second.size):
        return False  # the aspect ratios differ by more than rounding
    pair = [frame.convert("YCbCr") for frame in (first, second)]
    size = np.array(min(first.size, second.size))
    cell = max(4, size.max() / 64)  # pixels that are averaged, which removes most of the compression's error
    luma_size, chroma_size = (np.ceil(size / side).astype(int).tolist() for side in (cell, 2 * cell))
    luma = np.array([frame.resize(luma_size) for frame in pair], float)[..., 0]
    chroma = np.array([frame.resize(chroma_size) for frame in pair], float)[..., 1:] - 128
    luma_error, chroma_error = np.abs(luma[0] - luma[1]), np.abs(chroma[0] - chroma[1])
    edges = np.stack([np.hypot(*np.gradient(np.pad(plane, 1, "edge")))[1:-1, 1:-1] for plane in luma])
    sharpness = edges.mean((1, 2))
    return bool(
        luma_error.mean() <= 3.5  # exposure, cropping
        and (luma_error - edges.min(0) / 2).max() <= 25  # a changed detail; resampling shifts edges a little
        and chroma_error.mean() <= 0.8 + 0.15 * np.abs(chroma).mean()  # hue, saturation
        and chroma_error.max() <= 18  # a recoloured detail
        and sharpness.min() + 0.1 >= 0.94 * sharpness.max()  # blur
    )


def get_file_type(file: Item) -> str:
    """Return "clip", "raw" or "image". Of one shot's files, the image is the one that is ranked."""
    return "clip" if file.is_clip else "raw" if file.path.suffix.lower() in RAW_SUFFIXES else "image"


def get_shot_name(file_name: str) -> str:
    """Return what the names of one shot's files have in common.

    >>> {get_shot_name(name) for name in ("IMG_1.HEIC", "img_1.dng", "IMG_1_HEVC.MOV", "IMG_1.HEIC.mov", "IMG_1_3.mov")}
    {'img_1'}
    """
    stem = unicodedata.normalize("NFC", file_name).casefold().rpartition(".")[0]
    return re.sub(r"(_hevc|_3|\.heic|\.jpe?g)+$", "", stem)  # exporters and Apple Photos append these to the clip


def pair_companions(files: Sequence[tuple[str, Item]], signatures: Mapping[str, bytes]) -> dict[str, str]:
    """Map the key of each RAW file and Live Photo clip among the (key, file) pairs to the key of its one image.

    That is a JPEG, HEIC or JPEG XL with the same name and view. In another directory it must have similar colours too,
    or it is a graded export. Of several, one in the same directory is preferred, and then the closest in colour.
    """
    companions = [(key, file) for key, file in files if get_file_type(file) != "image" and signatures[key]]
    images_by_name = defaultdict(list)
    for key, file in files if companions else ():
        if file.path.suffix.lower() in _RENDERED_SUFFIXES and signatures[key]:
            images_by_name[get_shot_name(file.path.name)].append((key, file))
    matches = defaultdict(list)
    for key, file in companions:
        for image_key, image in images_by_name[get_shot_name(file.path.name)]:
            pair = _decode_signature(signatures[key]), _decode_signature(signatures[image_key])
            is_elsewhere, distance = file.path.parent != image.path.parent, _compute_colour_distance(*pair)
            if not (is_elsewhere and distance > _MAX_COLOUR_DISTANCE) and _have_same_view(*pair):
                matches[key].append((is_elsewhere, distance, image_key))
    return {key: min(candidates)[2] for key, candidates in matches.items()}


def _have_same_view(companion: Signature, image: Signature) -> bool:
    """Whether a RAW file or a short clip has its edges where `image` has them. Cameras reuse names such as IMG_0001."""
    if companion.duration > _MAX_LIVE_PHOTO_SECONDS:
        return False
    # A camera may crop the JPEG to another aspect ratio, and it crops a Live Photo's clip to stabilise it.
    whole, cropped = (image, companion) if companion.duration else (companion, image)
    crops = np.stack([_crop_centre(whole, cropped.aspect_ratio, scale) for scale in (1, 0.9, 0.8)])
    return bool((_compute_edges(crops) @ _compute_edges(cropped.frames).T).max() > _MIN_EDGE_CORRELATION)


def _crop_centre(signature: Signature, aspect_ratio: float, scale: float) -> np.ndarray:
    ratio, centre = aspect_ratio / signature.aspect_ratio, _SIGNATURE_SIDE / 2
    x, y = centre * scale * min(1, ratio), centre * scale * min(1, 1 / ratio)
    frame = Image.fromarray(signature.frames[0])
    return np.asarray(frame.resize(frame.size, box=(centre - x, centre - y, centre + x, centre + y)))


def _compute_edges(frames: np.ndarray) -> np.ndarray:
    """Return the brightness gradients of `frames` [F, side, side, 3] as unit vectors [F, 2 side²]."""
    gradients = np.stack(list(np.gradient(frames.mean(-1), axis=(1, 2))), 1).reshape(len(frames), -1)
    return gradients / (np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-9)


def _compute_colour_distance(first: Signature, second: Signature) -> float:
    """Compare chroma relative to brightness: 0 for the same colours at any exposure, and near 1 for colour and grey."""
    chromas = []
    for signature in (first, second):
        pixels = np.frombuffer(signature.fingerprint, np.uint8).reshape(-1, 3)
        chromas.append((pixels - pixels.mean(1, keepdims=True)) / (pixels.mean() + 1))
    return float(np.linalg.norm(chromas[0] - chromas[1]) / max(0.1, *map(np.linalg.norm, chromas)))
