"""A demonstration for video that needs no download: drawn clips of two entities, three actions and two scenes."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

from stt_lib.datasets.benchmarks.sample import CAVEATS, ensure_rendered
from stt_lib.errors import SttError
from stt_lib.settings import Settings, get_cache_directory
from stt_lib.types import Benchmark, Item, Query

VERSION = 1  # names the directory; raise it when a clip changes
ENTITIES = {"ball": "a red ball", "star": "a yellow star"}
ACTIONS = {"slide": "sliding sideways", "rise": "rising into the sky", "grow": "growing larger"}
SCENES = {"meadow": "over a green meadow", "sea": "over the sea at night"}
_SIDE, _FRAME_COUNT = 160, 16
_BACKGROUND_COLOURS = {"meadow": ("#a9dcff", "#4f9d3a"), "sea": ("#0b1030", "#17407e")}


def get_clip(entity: str, action: str, scene: str, *, dry: bool = False) -> Item:
    """One clip of the sample, rendered into the cache directory on first use."""

    def write_clip(path: Path) -> None:
        import av

        with av.open(str(path), "w") as container:
            stream = container.add_stream("mpeg4", rate=8, width=_SIDE, height=_SIDE, bit_rate=600_000, thread_count=1)
            for index in range(_FRAME_COUNT):
                frame = av.VideoFrame.from_image(_draw_frame(entity, action, scene, index / (_FRAME_COUNT - 1)))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())

    return ensure_rendered(
        get_cache_directory() / f"sample-clips-v{VERSION}" / f"{entity}-{action}-{scene}.mp4", write_clip, dry
    )


def make_query(reference: str, text: str, dry: bool = False) -> Query:
    """A query on the sample. It has a target if `text` is one of the sample's own."""
    parts_by_name = {"-".join(parts) + ".mp4": parts for parts in product(ENTITIES, ACTIONS, SCENES)}
    if reference not in parts_by_name:
        raise SttError(f"The sample has no clip {reference!r}. Choose from: {', '.join(parts_by_name)}.")
    parts = parts_by_name[reference]
    target_parts = {
        f"the same, but {phrase}": (*parts[:axis], value, *parts[axis + 1 :])
        for axis, values in enumerate((ENTITIES, ACTIONS, SCENES))
        for value, phrase in values.items()
    }
    targets = (get_clip(*target_parts[text], dry=dry).id,) if text in target_parts else ()
    return Query(text=text, reference=get_clip(*parts, dry=dry), targets=targets, exclude=(reference,))


def get_sample_directory() -> Path:
    [directory] = {get_clip(*parts).path.parent for parts in product(ENTITIES, ACTIONS, SCENES)}
    return directory


def load_sample_clips(root: Path, settings: Settings) -> Benchmark:
    """Each clip is the reference of one query, which changes its entity, its action or its scene, in turn."""
    combinations, queries = list(product(ENTITIES, ACTIONS, SCENES)), []
    for index, parts in enumerate(combinations):
        axis = (index + index // 6) % 3
        task, values = (("entity", ENTITIES), ("action", ACTIONS), ("scene", SCENES))[axis]
        next_value = [*values, *values][list(values).index(parts[axis]) + 1]
        query = make_query("-".join(parts) + ".mp4", f"the same, but {values[next_value]}", settings.dry)
        queries.append(replace(query, id=str(index), task=f"new {task}"))
    gallery, metrics = tuple(get_clip(*parts, dry=settings.dry) for parts in combinations), ("R@1", "R@2", "R@5")
    return Benchmark(name="sample/clips", queries=tuple(queries), gallery=gallery, metrics=metrics, caveats=CAVEATS)


def _draw_frame(entity: str, action: str, scene: str, time: float) -> Image.Image:
    """One frame, drawn large and scaled down for smooth edges. Coordinates are fractions of the side."""
    side, (sky, ground) = 4 * _SIDE, _BACKGROUND_COLOURS[scene]
    image = Image.new("RGB", (side, side), sky)
    draw = ImageDraw.Draw(image)

    def draw_disc(x: float, y: float, radius: float, colour: str) -> None:
        draw.circle((x * side, y * side), radius * side, fill=colour)

    draw.rectangle((0, 0.7 * side, side, side), fill=ground)
    if scene == "meadow":
        for x, y, radius in ((0.72, 0.17, 0.05), (0.79, 0.14, 0.07), (0.87, 0.17, 0.05)):
            draw_disc(x, y, radius, "white")
    else:
        draw_disc(0.82, 0.16, 0.07, "#e8e8d8")
        for row, start in product((0.78, 0.9), range(8)):
            draw.arc((start * side / 8, row * side - 20, (start + 1) * side / 8, row * side + 20), 0, 180, "#7fb2e5", 5)
    x, y, radius = {
        "slide": (0.15 + 0.7 * time, 0.6, 0.11),
        "rise": (0.45, 0.68 - 0.55 * time, 0.11),
        "grow": (0.45, 0.55, 0.05 + 0.25 * time),
    }[action]
    if entity == "ball":
        draw_disc(x, y, radius, "#d62718")
    else:
        spikes = [(1.25 * radius * (0.42 if point % 2 else 1), point * math.pi / 5) for point in range(10)]
        draw.polygon([((x + r * math.sin(a)) * side, (y - r * math.cos(a)) * side) for r, a in spikes], fill="#ffd21f")
    return image.reduce(4)
