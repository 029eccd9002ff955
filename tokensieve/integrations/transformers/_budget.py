"""How many tokens of an image or video stay."""

from dataclasses import dataclass
from decimal import Decimal

from tokensieve import _validate, cdpruner
from tokensieve.integrations.transformers._prompts import Item


@dataclass(frozen=True)
class Budget:
    """One of the two is None."""

    q: float | None = None
    keep: int | None = None

    @classmethod
    def checked(cls, q: object, keep: object) -> "Budget":
        if (q is None) == (keep is None):
            raise TypeError(f"give either q or keep, got {'neither' if q is None else 'both'}")
        if keep is None:
            return cls(q=_validate.fraction("q", q))
        return cls(keep=_validate.integer("keep", keep, 1))

    def count(self, tokens: int) -> int:
        """With CDPruner's rounding of q."""
        if self.keep is not None:
            return min(self.keep, tokens)
        percent = float(100 * Decimal(str(self.q)))  # 100 * 0.55 is over 55.
        return cdpruner.keep_count(tokens, percent)

    def exact(self, item: Item, least: int, reason: str) -> int | None:
        """`keep` for a method that needs `least`, or None if q was given."""
        if self.keep is None:
            return None
        if self.keep < least:
            kind = "a video" if item.is_video else "an image"
            raise ValueError(
                f"keep must be at least {least:,} for {kind} of prompt {item.row}, as {reason}, "
                f"got {self.keep:,}"
            )
        return self.count(item.places.numel())
