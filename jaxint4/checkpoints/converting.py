"""What to check, and what to carry over, when a checkpoint is saved in another layout."""

from jaxint4.checkpoints import adapter, card
from jaxint4.checkpoints.files.source import Source, locate
from jaxint4.checkpoints.foreign import packed, peft
from jaxint4.checkpoints.native import store as native
from jaxint4.models.decoder import Model


def check_holds(layout: str, model: Model) -> None:
    """Raises if the layout cannot hold the model, so that long work need not come first."""
    if layout in packed.LAYOUTS:
        packed.plan(model.with_blocks(tuple(model.layers)), layout)
    elif layout == "peft":
        peft.adapters_of(model)


def card_of(source: Source, base: Source | None) -> card.Card:
    """Returns the checkpoint's model card, or makes one. Only an adapter has a `base`."""
    if found := card.read(source.folder):
        return found
    if base:
        return card.Card(str(base), "LoRA")
    settings = packed.read_settings(source)
    method = f"as in the base, a {settings.get('quant_method')} checkpoint" if settings else None
    return card.Card(str(source), method)


def portable_base(source: Source, base: Source | None) -> Source | None:
    """Returns an adapter's base if transformers loads from it the weights that were adapted."""
    if base is None or locate(base, [native.MANIFEST]).has(native.MANIFEST) or base.is_multimodal:
        return None
    known = adapter.read(source).base if adapter.is_adapter(source) else peft.recorded_base(source)
    is_inside = source.folder in (base.folder, base.folder.parent)
    return None if is_inside or (known and known.format) else base
