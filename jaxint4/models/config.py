"""The settings of a whole decoder."""

import dataclasses

from jaxint4.models.stage import Site, Stage


@dataclasses.dataclass(frozen=True)
class Config:
    """What a family reads from `config.json`.

    Attributes:
        family: Hugging Face's `model_type`.
        context: The most tokens that one sequence may hold.
        blocks: The stages of each layer.
        tied: The embedding is the output head too.
        embedding_scale, logit_scale: What embeddings and logits are multiplied by.
    """

    family: str
    vocab: int
    context: int
    blocks: tuple[tuple[Stage, ...], ...] = dataclasses.field(repr=False)
    tied: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def hidden(self) -> int:
        return self.blocks[0][0].hidden

    @property
    def sites(self) -> list[Site]:
        return [site for block in self.blocks for stage in block for site in stage.sites()]

    @property
    def widest_input(self) -> int:
        return max(site.inputs for site in self.sites)
