"""Write data_manifests/edits/object-boxes.csv: the box of the object that a GeneCIS query names, in its target.

Usage: python tools/box_objects.py, with the data in STT_DATA. The boxes are a detector's, so they are model-labelled.
"""

import pandas as pd
import torch
from PIL import Image
from tqdm import tqdm
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from stt_lib import load_benchmark
from stt_lib.support.files import shipped

DETECTOR, CONFIDENCE, SIDE = "facebook/detr-resnet-50", 0.7, 640

model = AutoModelForObjectDetection.from_pretrained(DETECTOR).eval()
processor = AutoImageProcessor.from_pretrained(DETECTOR, size={"shortest_edge": SIDE, "longest_edge": SIDE})
benchmark = load_benchmark("genecis/object", missing="drop")
paths = {item.id: item.path for item in benchmark.gallery}
objects = pd.DataFrame([(query.targets[0], query.text) for query in benchmark.queries], columns=["photo", "object"])
objects = objects[
    objects["object"].isin(model.config.label2id)
]  # it detects countable objects, and no regions such as "wall"

rows = []
for image_id, names in tqdm(objects.groupby("photo")["object"]):
    with torch.inference_mode():
        output = model(**processor(Image.open(paths[image_id]).convert("RGB"), return_tensors="pt"))
    [detections] = processor.post_process_object_detection(output, CONFIDENCE, [(1, 1)])
    for name in sorted(set(names)):
        if len(boxes := detections["boxes"][detections["labels"] == model.config.label2id[name]].clamp(0, 1)):
            largest = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1).argmax()]
            rows.append((paths[image_id].name, name, *largest.tolist()))
table = pd.DataFrame(rows, columns=["photo", "object", "left", "top", "right", "bottom"])
table.round(3).to_csv(shipped("data_manifests") / "edits" / "object-boxes.csv", index=False)
