"""The files and revisions that a model in memory derives from, for detecting lost updates."""

from dataclasses import dataclass, field
from pathlib import Path

from knnserve.card import Card
from knnserve.utils.permissions import OWNER_ONLY, UNRESTRICTED, Restrictions

#: A version, and the numbers of rows added and removed since training. The version alone is
#: ambiguous, because removing added rows restores it.
Revision = tuple[str, int, int]


def get_revision(card: Card) -> Revision:
    updates = card.get("updates")
    if not updates:
        return card["version"], 0, 0
    return card["version"], updates["added"], updates["removed"]


@dataclass
class Lineage:
    """A model's source files, ancestor revisions and inherited file permissions."""

    #: The files that the model or an ancestor was loaded from or saved to.
    paths: set[Path] = field(default_factory=set)
    #: The revisions that `add` and `remove` derived the model from.
    ancestor_revisions: frozenset[Revision] = frozenset()
    #: The access restrictions of the files that all of the model's rows came from, or None if
    #: unknown. A child does not inherit them, because it may contain rows from another source.
    restrictions: Restrictions | None = None

    def get_restrictions(self, card: Card) -> Restrictions:
        """Return the restrictions on files written from the model that has this `card`."""
        if self.restrictions is not None:
            return self.restrictions
        return UNRESTRICTED if card.get("public") else OWNER_ONLY

    def list_serving_names(self, card: Card) -> list[str]:
        """Return the names under which a server may have served the model that has this `card`."""
        # A server of several models names each after its file.
        return [*sorted(path.stem for path in self.paths), card["name"]]

    def derive_child(self, card: Card) -> "Lineage":
        """Return the lineage of an update to the model that has this lineage and `card`."""
        return Lineage(set(self.paths), self.ancestor_revisions | {get_revision(card)})
