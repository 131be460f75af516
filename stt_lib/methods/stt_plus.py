"""stt-plus: STT's shifted captions select a shortlist, and two terms on its regions can each veto an image.

    score = z(match) + change_weight x log sigmoid z(change) + keep_weight x log sigmoid z(keep)

z standardizes over the shortlist. A log-sigmoid is flat for a high value and steep for a low one, so a high value of
one term does little to offset a low value of the other.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from stt_lib.index.requirements import Requirements
from stt_lib.methods.data import Data
from stt_lib.methods.method import Scored, register_method
from stt_lib.methods.parsing import split_modification
from stt_lib.methods.queries import NEGATIVE_WEIGHT, embed_text_pairs
from stt_lib.methods.ranking import rescore, standardised
from stt_lib.methods.regions import ChangeWeight, KeepWeight, RemovalWeight, RerankDepth, match_reference, match_text
from stt_lib.methods.stt import ALPHA, Alpha, TransitionFlag
from stt_lib.transition import transition as apply_transition

_REGION_COUNT = 2


@register_method("stt-plus", Requirements(images=True, regions=True, reference_embedding=True, target_captions=True))
def score_stt_plus(
    data: Data,
    transition: TransitionFlag = True,
    alpha: Alpha = ALPHA,
    change_weight: ChangeWeight = 5,
    keep_weight: KeepWeight = 2,
    removal_weight: RemovalWeight = NEGATIVE_WEIGHT,
    checked: RerankDepth = 200,
) -> Scored:
    pairs = [split_modification(query.text) if removal_weight else (query.text, "") for query in data.queries]
    positive, negative = embed_text_pairs(data, pairs).unbind(1)
    # The mean caption replaces an empty positive text. It may name the removed object, which the negative text offsets.
    target = positive.where(positive.any(1, keepdim=True), normalize(data.captions.mean(1), dim=-1))
    embeddings = apply_transition(data.captions, target - removal_weight * negative, alpha * transition).mean(1)
    data.load_regions()
    cosines = data.cosine(embeddings)

    def compute_terms(shortlist: Data, row: int, columns: Tensor) -> dict[str, Tensor]:
        reference, regions = shortlist.reference_regions[0].to(data.device), shortlist.regions.to(data.device)
        change, keep = match_text(positive[row], regions, _REGION_COUNT), match_reference(reference, regions)
        match, change, keep = standardised(torch.stack([cosines[row, columns], change, keep]))
        return {"match": match, "change": change_weight * logsigmoid(change), "keep": keep_weight * logsigmoid(keep)}

    return replace(rescore(data, cosines, checked, compute_terms), query_embeddings=embeddings)
