"""What a merge kept."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class MergeReport:
    """The loss of each model, on the data that `scored_on` names.

    Attributes:
        change_made: For a function that is no loss: the share of the adapters' change to its
            outputs that the merge makes. The losses are then squared distances from the adapted
            model's outputs, with the base's as 1.
    """

    base_loss: float
    adapter_loss: float
    merged_loss: float
    scored_on: str
    change_made: float | None = None

    @property
    def gain_kept(self) -> float | None:
        """The share of the adapter's gain over the base that is left, if it had a gain."""
        if self.change_made is not None:
            return self.change_made
        gain = self.base_loss - self.adapter_loss
        return (
            (self.base_loss - self.merged_loss) / gain
            if gain > 3e-4 * abs(self.base_loss)
            else None
        )

    def __str__(self) -> str:
        if self.change_made is not None:
            return (
                f"Outputs on {self.scored_on}: the merge makes {self.change_made:.1%} of the "
                f"adapters' change, and its squared error is {self.merged_loss:.2f} of the base's"
            )
        kept = "" if self.gain_kept is None else f" ({self.gain_kept:.1%} of the gain kept)"
        return (
            f"Loss on {self.scored_on}: base {self.base_loss:.4f}, adapter "
            f"{self.adapter_loss:.4f}, merged {self.merged_loss:.4f}{kept}"
        )
