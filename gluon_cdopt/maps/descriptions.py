"""A map's class and settings as plain data, and the map that such a description stands for."""

from __future__ import annotations

from typing import Any

from mxnet.gluon import HybridBlock

from .. import manifolds
from .blocks import READY_MADE, ReadyMadeMap
from .files import SavedMap

_MAPS = {f"gluon_cdopt.maps.{cls.__name__}": cls for cls in READY_MADE}
_MANIFOLDS = {
    f"gluon_cdopt.manifolds.{name}": cls
    for name, cls in vars(manifolds).items()
    if isinstance(cls, type) and issubclass(cls, manifolds.Manifold)
}


def class_name(cls: Any) -> str:
    """The public name of a class of ours. A user's goes by its bare name, since its module may change."""
    for name, known in (*_MAPS.items(), *_MANIFOLDS.items()):
        if cls is known:
            return name
    return getattr(cls, "__name__", type(cls).__name__)


def describe(block: HybridBlock, weight: str, place: int) -> SavedMap:
    settings = block.settings() if isinstance(block, ReadyMadeMap) else {}
    if "manifold_class" in settings:
        settings["manifold_class"] = class_name(settings["manifold_class"])
    return SavedMap(weight, place, class_name(type(block)), settings)


def as_text(saved: SavedMap) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in saved.settings.items())
    text = f"{saved.class_name}({arguments})"
    return text.replace("gluon_cdopt.maps.", "").replace("gluon_cdopt.manifolds.", "")


def build(source: Any, saved: SavedMap) -> ReadyMadeMap:
    """The map that `saved` describes, if it needs no class of the user's. `source` is for the errors."""

    def look_up(name: Any, classes: dict[str, Any]) -> Any:
        if not isinstance(name, str) or name not in classes:
            raise ValueError(
                f"{source} needs the class {name} on {saved.weight}, and load_adapter builds only those of "
                "gluon_cdopt. Call parametrize with the same map, and then the adapter's load"
            )
        return classes[name]

    cls = look_up(saved.class_name, _MAPS)
    settings = dict(saved.settings)
    if "manifold_class" in settings:
        settings["manifold_class"] = look_up(settings["manifold_class"], _MANIFOLDS)
    try:
        block = cls(**settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} has a map that cannot be built, {as_text(saved)}: {error}") from None
    if block.settings() != settings:
        raise ValueError(f"{source} is damaged: {as_text(saved)} does not have the settings of its class")
    return block
