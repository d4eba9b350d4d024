"""The catalogue in the store, which is read again only when one of its files has changed."""

from typing import Self

from pydantic import BaseModel

from twotower_core.runtime.storage import Storage
from twotower_core.spec.tables import Items, Source
from twotower_features.ingest.expressions import is_volatile
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.rejects import Notes
from twotower_features.ingest.source_files import recipe_of
from twotower_features.ingest.sources.batches import BatchReader
from twotower_features.ingest.tables.items_and_users import ItemTable, read_items
from twotower_features.store.files import load, save


class StoredCatalogue(BaseModel, frozen=True):
    recipe: str | None  # See `recipe_of`. It is None if a source cannot tell that it has changed.
    items: str
    left_out: str
    notes: Notes
    joined: dict[str, str]  # The path that each column which is joined comes from.

    @classmethod
    def current(
        cls, known: Self | None, loader: Loader, items: Items, storage: Storage, commit: int
    ) -> Self:
        """The catalogue as its files have it now: `known` itself, if they are as they were."""
        sides = [each for each in (items.hours, items.groups) if isinstance(each, Source)]
        sources = [items, *items.joins, *sides]
        versions = list(map(BatchReader(loader.folder, loader.frames).versions, sources))
        is_versioned = all(all(each.values()) for each in versions)
        recipe = recipe_of(items, loader.zone, versions) if is_versioned else None
        if known and recipe and known.recipe == recipe:
            return known
        table, before = read_items(loader, items), known.read(storage) if known else None
        if any(map(is_volatile, sources)):
            recipe = None
        if (
            known
            and before
            and before.items.equals(table.items)
            and before.left_out.equals(table.left_out)
        ):
            names = known.items, known.left_out
        else:
            names = (
                save(storage, commit, table.items),
                save(storage, commit, table.left_out.to_frame("id")),
            )
        return cls(
            recipe=recipe,
            items=names[0],
            left_out=names[1],
            notes=loader.rejects.notes(),
            joined={
                name: path for (table, name), path in loader.joined.items() if table == "items"
            },
        )

    def read(self, storage: Storage) -> ItemTable:
        return ItemTable(load(storage, self.items), load(storage, self.left_out)["id"])
