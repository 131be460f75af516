"""Generated miniatures of the benchmarks, in their official layouts."""

import csv
import json
import zlib

import numpy as np
from PIL import Image

from stt_lib.datasets.benchmarks.sample import get_sample_image


def write_image(path, seed=None, size=(48, 36)):
    """A small image of coloured blocks that differs for every file name."""
    rng = np.random.default_rng(zlib.crc32(path.name.encode()) if seed is None else seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(0, 256, (3, 4, 3), dtype=np.uint8)).resize(size, Image.Resampling.NEAREST).save(path)
    return path


def write_photo_and_resized_copy(directory):
    """Write cat.png and, at half its size, small.jpg. Returns the photo."""
    photo = Image.open(get_sample_image("cat", "colour").path)
    photo.save(directory / "cat.png")
    photo.reduce(2).save(directory / "small.jpg", quality=80)
    return photo


def write_clip(path, frames=None, times=None, codec="mpeg4", rotation=0, options=None, rate=10, form=None):
    """A clip of the given frames, shown from `times` in ticks of `rate`. By default, blocks that differ by name."""
    import av

    if frames is None:
        blocks = np.random.default_rng(zlib.crc32(path.name.encode())).integers(0, 256, (4, 2, 2, 3), dtype=np.uint8)
        frames = blocks.repeat(16, 1).repeat(16, 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", form, options=options) as container:
        stream = container.add_stream(codec, rate=rate, width=frames[0].shape[1], height=frames[0].shape[0])
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_raw_file(path, scene, preview=None, orientation=1):
    """A camera's DNG of the RGB array `scene`, with the image `preview` embedded as a JPEG."""
    import tifffile

    linear = (scene / 255) ** 2.2 * 65535
    mosaic = linear[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = linear[::2, ::2, 0], linear[1::2, 1::2, 2]
    srgb = [n for value in (32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570) for n in (value, 10000)]
    camera = [(271, "s", 0, "Example"), (272, "s", 0, "Camera"), (274, "H", 1, orientation)]
    camera += [(50706, "B", 4, (1, 4, 0, 0)), (50721, "2i", 9, srgb), (50728, "2I", 3, (1,) * 6)]
    sensor = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "I", 1, 65535)]
    with tifffile.TiffWriter(path) as file:
        if preview:
            file.write(np.asarray(preview), compression="jpeg", subfiletype=1, subifds=1, extratags=camera)
        file.write(mosaic.astype(np.uint16), photometric="cfa", extratags=sensor + ([] if preview else camera))
    return path


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def create_circo(root):
    coco, ids = root / "CIRCO" / "COCO2017_unlabeled", range(1, 56)
    for number in ids:
        write_image(coco / "unlabeled2017" / f"{number:012d}.jpg")
    write_json(coco / "annotations" / "image_info_unlabeled2017.json", {"images": [{"id": number} for number in ids]})
    test = [
        {"id": i, "reference_img_id": i + 1, "relative_caption": f"has {i} dogs", "shared_concept": "x"}
        for i in range(4)
    ]
    labels = [
        {"target_img_id": 10 + i, "gt_img_ids": [10 + i, 20 + i], "semantic_aspects": ["negation"]} for i in range(4)
    ]
    write_json(root / "CIRCO" / "annotations" / "test.json", test)
    write_json(root / "CIRCO" / "annotations" / "val.json", [a | b for a, b in zip(test, labels, strict=True)])


def create_cirr(root):
    for split, directory, base_directory in (
        ("val", "dev", root / "CIRR"),
        ("test1", "test1", root / "CIRR" / "cirr" / "img_raw"),
    ):
        names = [f"{directory}-{i}-0-img0" for i in range(54)]
        for name in names:
            write_image(base_directory / directory / f"{name}.png")
        write_json(
            root / f"CIRR/cirr/image_splits/split.rc2.{split}.json", {n: f"./{directory}/{n}.png" for n in names}
        )
        records = [
            {
                "pairid": 100 + i,
                "reference": names[i],
                "caption": f"add {i} cats",
                "img_set": {"members": names[i : i + 6]},
            }
            | ({"target_hard": names[i + 2]} if split == "val" else {})
            for i in range(0, 24, 6)
        ]
        write_json(root / f"CIRR/cirr/captions/cap.rc2.{split}.json", records)


def create_fashioniq(root):
    for category, count in (("dress", 2), ("shirt", 3), ("toptee", 2)):
        asins = [f"B{category}{i}" for i in range(14)]
        for index, asin in enumerate(asins):
            write_image(root / "FashionIQ" / "images" / f"{asin}.{'png' if index % 2 else 'jpg'}")
        write_json(root / f"FashionIQ/image_splits/split.{category}.val.json", asins)
        records = [
            {"candidate": asins[i], "target": asins[i + 5], "captions": ["is red.", " longer?"]} for i in range(count)
        ]
        write_json(root / f"FashionIQ/captions/cap.{category}.val.json", records)


def create_genecis(root):
    for number in range(1, 13):
        write_image(root / "coco" / "val2017" / f"{number:012d}.jpg")
        write_image(root / "visual_genome" / ("VG_100K" if number % 2 else "VG_100K_2") / f"{number}.jpg")
    entry_makers = {
        "object": lambda n: {"val_image_id": n},
        "attribute": lambda n: {"image_id": n, "instance_bbox": [9, 8, 20, 12]},
    }
    for category, entry in entry_makers.items():
        for action in ("focus", "change"):
            records = [
                {"condition": word, "reference": entry(1 + i // 2), "target": entry(5 + i)}
                | {"gallery": [entry(n) for n in range(9, 13)]}
                for i, word in enumerate(["car", "car", "tree", "sky"])
            ]
            write_json(root / "genecis" / f"{action}_{category}.json", records)


def create_caption_benchmarks(root):
    """Photos 1 to 6 are the gallery. The last has a third caption, and stray spaces."""
    texts = {n: [f"a photo of {n} dogs", f"{n} dogs in a park", *[" no  cats\n"] * (n == 6)] for n in range(1, 13)}
    for split, numbers in (("val", range(1, 7)), ("train", range(7, 13))):
        records = [{"image_id": n, "caption": text} for n in numbers for text in texts[n]]
        write_json(root / f"coco/annotations/captions_{split}2017.json", {"annotations": records})
    images = [
        {"cocoid": n, "filepath": "val2014", "filename": f"{n}.jpg", "sentences": [{"raw": text} for text in texts[n]]}
        | {"split": "test" if n < 7 else ["val", "train", "restval"][n % 3]}
        for n in texts
    ]
    for name in ("coco/annotations/dataset_coco.json", "flickr30k/dataset_flickr30k.json"):
        write_json(root / name, {"images": images})
    for n in range(1, 7):
        write_image(root / "coco/val2014" / f"{n}.jpg"), write_image(root / "flickr30k/flickr30k-images" / f"{n}.jpg")


def create_video_benchmarks(root):
    names = [f"u{i // 3}_{i}_{i + 8}" for i in range(6)]
    write_table(
        root / "egocvr/egocvr_data.csv", [{"clip_name": name, "video_uid": name[:2]} for name in [*names, names[1]]]
    )
    rows = [
        {
            "video_clip_id": names[reference],
            "target_clip_ids": str([names[i] for i in targets]),
            "instruction": "Shake it.",
        }
        | {"video_clip_narration": "#C C takes the sieve", "local_idx": str(local)}
        | {"global_idx": str([i for i in range(7) if i != reference or reference in targets])}
        for reference, targets, local in [(0, [1, 1], [1, 2, 6]), (3, [3, 4], [3, 4, 5]), (5, [4], [4])]
    ]
    write_table(root / "egocvr/egocvr_annotations_gallery.csv", rows)
    write_table(
        root / "egocvr/egocvr_annotations.csv", [{k: v for k, v in row.items() if "idx" not in k} for row in rows]
    )
    rows = [
        {"txt1": "Cows", "txt2": "Goats", "pth1": f"1/{i}", "pth2": f"1/{i + 1}", "edit": "goats"} for i in range(3)
    ]
    write_table(root / "webvid-covr/webvid8m-covr_test.csv", rows)
    people = [{"file": f"clips/{p}_{a}.mp4", "person": p, "action": a} for p in ("p0", "p1") for a in ("bend", "jack")]
    write_table(root / "clips/weizmann/labels.csv", people)
    paths = [f"egocvr/clips/{name[:2]}/{name}.mp4" for name in names] + [
        f"webvid-covr/videos/1/{i}.mp4" for i in range(4)
    ]
    for path in paths + [f"clips/weizmann/{row['file']}" for row in people]:
        write_clip(root / path)


def create_shoes(root):
    names, base_directory = [f"img_womens_boots_{number}.jpg" for number in range(8)], root / "Shoes"
    for name in names:
        write_image(base_directory / "womens_boots" / "0" / name)
    pairs = ((0, 1), (1, 2), (4, 5), (6, 7))
    records = [{"ReferenceImageName": names[a], "ImageName": names[b], "RelativeCaption": "is red"} for a, b in pairs]
    write_json(base_directory / "relative_captions_shoes.json", records)
    (base_directory / "eval_im_names.txt").write_text("\n".join(names[:4]))
    (base_directory / "train_im_names.txt").write_text("\n".join(names[4:]))


def create_benchmarks(root):
    for create_benchmark in (
        create_circo,
        create_cirr,
        create_fashioniq,
        create_genecis,
        create_caption_benchmarks,
        create_video_benchmarks,
        create_shoes,
    ):
        create_benchmark(root)
    return root
