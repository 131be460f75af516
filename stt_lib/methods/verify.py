"""verify: the MLLM judges the best few results of another method, one candidate at a time."""

from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, Field
from torch import Tensor

from stt_lib.errors import NoReferenceError
from stt_lib.index.requirements import Requirements, combine_requirements
from stt_lib.methods.data import Data
from stt_lib.methods.method import Fraction, Scored, find_method, register_method
from stt_lib.methods.ranking import rescore
from stt_lib.settings import Settings

COMPOSED_PROMPT = (
    'The first image is a reference, and this change to it is requested: "{text}". '
    "Does the second image show the reference's subject with that change? Answer yes or no."
)
TEXT_PROMPT = 'Does the image match this description: "{text}"? Answer yes or no.'


def _check_first_stage(name: str) -> str:
    if find_method(name).name == "verify":
        raise ValueError("name another method than verify")
    return name


def _get_requirements(settings: Settings, only_clips: bool) -> Requirements:
    first_stage = find_method(settings.first_stage).get_requirements(settings, only_clips)
    return combine_requirements(first_stage, Requirements(prompts=True))


@register_method("verify", _get_requirements, get_delegates=lambda settings: [settings.first_stage])
def score_verified(
    data: Data,
    first_stage: Annotated[
        str, AfterValidator(_check_first_stage), Field(description="The method that proposes the candidates")
    ] = "compose",
    verify_depth: Annotated[int, Field(ge=1, le=1000, description="How many candidates are judged")] = 6,
    verify_threshold: Annotated[Fraction, Field(description="Candidates below this P(yes) are demoted")] = 0.5,
) -> Scored:
    """Candidates with P(yes) < `verify_threshold` move behind the other judged ones. Each group keeps its order.

    The probabilities are not used as scores, since a small MLLM says yes to nearly everything, and the differences
    between its probabilities would then replace a good order with noise.
    """
    method = find_method(first_stage)
    data.report_call(method)
    try:
        first = method.run(data.only())
    except NoReferenceError:
        data.warn(f"first_stage={method.name} needs a reference, so text+not ranks the queries without one.")
        method = find_method("text+not")
        data.report_call(method)
        first = method.run(data.only())

    def demote_rejected(shortlist: Data, row: int, columns: Tensor) -> Tensor:
        [probabilities] = shortlist.judge_candidates(COMPOSED_PROMPT if data.queries[row].reference else TEXT_PROMPT)
        scores = first.scores[row, columns].double()
        return scores.where(probabilities >= verify_threshold, scores - (scores.max() - scores.min()) - 1)

    reranked = rescore(data, first.scores, verify_depth, demote_rejected, method.no_match_score)
    return replace(first, scores=reranked.scores, terms={})
