"""What a method reads, as it declares it.

Requirements let a front end download models, estimate work and index ahead of a query. No result depends on them,
since `Data` computes whatever a method reads.
"""

from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True)
class Requirements:
    images: bool = False
    """The embedding of each whole gallery image."""
    views: bool = False
    """The first `m` views of each gallery image."""
    regions: bool = False
    """The regions of each gallery image and of the reference."""
    gallery_captions: bool = False
    reference_embedding: bool = False
    target_captions: bool = False
    """STT's sampled captions, Eq. 2."""
    prompts: bool = False
    """The MLLM's answers to other prompts about the reference."""
    sentence_encoders: tuple[tuple[str, str], ...] = ()
    """The role, such as "sbert", and the name of each text-only model."""

    @property
    def mllm(self) -> bool:
        return self.target_captions or self.prompts

    @property
    def reference(self) -> bool:
        """Whether a query must have a reference."""
        return self.reference_embedding or self.mllm


def combine_requirements(*requirements: Requirements) -> Requirements:
    """The union.

    >>> combine_requirements(Requirements(images=True), Requirements(prompts=True)).reference
    True
    """
    names = [field.name for field in fields(Requirements) if field.type is bool]
    flags = {name: any(getattr(part, name) for part in requirements) for name in names}
    sentence_encoders = dict.fromkeys(pair for part in requirements for pair in part.sentence_encoders)
    return Requirements(**flags, sentence_encoders=tuple(sentence_encoders))
