"""Name the subject of a reference, and find it in the gallery. docs/methods.md#compose has the equations."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from stt_lib.methods.words import load_words

if TYPE_CHECKING:
    from stt_lib.methods.data import Data

# Log priors. People call an animal or an object the subject, rather than the furniture or the scenery around it.
# "A person" is last, since it fits too many images to tell them apart.
CATEGORY_PRIORS = {"animals": 1.0, "objects": 0.0, "activities": -0.7, "fixtures": -1.0, "scenes": -1.5, "people": -2.5}
NAME_PRIORS = {name: prior for category, prior in CATEGORY_PRIORS.items() for name in load_words(category)}
NAMES = list(NAME_PRIORS)
TEMPLATE = "a photo of {}."
CAPTIONS = [TEMPLATE.format(name) for name in NAMES]
CANDIDATE_COUNT = 6
NAMING_SCALE = 0.9
PRESENCE_SCALE, RIVAL_SCALE, PRESENCE_BIAS = 1.3, 0.35, 3.3
_BATCH_SIZE = 8192


def embed_subjects(data: Data, names: Sequence[str] = NAMES) -> Tensor:
    """Return unit embeddings [K, d] of `names`, centered on the mean of `NAMES`. An unlisted name is embedded."""
    listed = data.once(embed_captions)
    rows = dict(zip(NAMES, listed, strict=True))
    embeddings = [rows[name] if name in rows else data.embed(TEMPLATE.format(name))[0] for name in names]
    return normalize(torch.stack(embeddings) - listed.mean(0), dim=-1)


def score_names(data: Data, images: Tensor) -> Tensor:
    """Return the cosines of `images` [n, d] with `NAMES`, as z-scores within each image: [n, names]."""
    cosines = images @ data.once(embed_subjects).T
    return normalize(cosines - cosines.mean(1, keepdim=True), dim=1) * (cosines.shape[1] - 1) ** 0.5


def propose_subjects(data: Data) -> list[dict[str, float]]:
    """Return each reference's candidate subjects with their probabilities, the most probable first."""
    logits = NAMING_SCALE * score_names(data, data.references) + torch.tensor(list(NAME_PRIORS.values()))
    top_logits, top_indices = logits.topk(CANDIDATE_COUNT)
    return [
        {NAMES[index]: probability for index, probability in zip(indices, probabilities, strict=True)}
        for indices, probabilities in zip(top_indices.tolist(), top_logits.softmax(1).tolist(), strict=True)
    ]


def compute_presence(data: Data, subjects: Tensor) -> Tensor:
    """Return the log probability [K, N] that each gallery image shows each of `subjects` [K, d].

    It depends on no other image, so it means the same in a gallery of any size or content.
    """
    mean, deviation, best = data.once(_compute_name_statistics)
    scores = (data.cosine(subjects) - mean) / deviation
    return logsigmoid(PRESENCE_SCALE * scores - RIVAL_SCALE * (best - mean) / deviation - PRESENCE_BIAS)


def iterate_images(data: Data) -> Iterator[Tensor]:
    """Yield the gallery's embeddings in batches, so that a large gallery is never copied whole."""
    for columns in torch.arange(len(data.gallery)).split(_BATCH_SIZE):
        yield data.only(columns=columns).pictures


def embed_captions(data: Data) -> Tensor:
    """Return the unit embeddings [names, d] of `CAPTIONS`."""
    return data.embed_bank(CAPTIONS)


def _compute_name_statistics(data: Data) -> Tensor:
    """Return the mean, the standard deviation and the maximum of each image's cosines with `NAMES`: [3, N]."""
    batches = (images @ data.once(embed_subjects).T for images in iterate_images(data))
    statistics = [torch.stack([cosines.mean(1), cosines.std(1) + 1e-6, cosines.amax(1)]) for cosines in batches]
    return torch.cat(statistics, dim=1)
