"""Adapts a plan to the layers that it names: to their adapters, their hooks and their computed weights.

A hook may need any part of a tensor, and a parametrization any part of a weight. In a region that has either,
columns gather their outputs and rows take whole inputs, so everything between them is as in one process.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import nn

from parlab import _torch
from parlab.parallel._support.tensor.kinds import adapter_in, computes_its_weight

Styles = dict[str, str]  # the full name of a module, a parameter or an attribute -> its style
GATHERED = {"column": "column_gather", "row": "row_scatter"}
SPLITTING = ("vocab", *GATHERED, *GATHERED.values())


def is_within(name: str, others: Iterable[str]) -> bool:
    return any(not other or name == other or name.startswith(f"{other}.") for other in others)


def role_of(style: str) -> str:
    """Every kind of column has the role "column". Any other style is its own role, without its numbers."""
    word = style.partition("=")[0]
    return "column" if word in ("heads", "kv_heads", "qkv", "fused") else word


def regions_of(styles: Mapping[str, str]) -> dict[str, list[str]]:
    """The smallest modules that hold both a column and a row, each with the names of these layers."""
    layers = {name: role_of(style) for name, style in styles.items() if role_of(style) in GATHERED}
    holders = {(holder, role) for name, role in layers.items() for holder in _ancestors(name)}
    regions: dict[str, list[str]] = {}
    for name, role in layers.items():
        partner = "row" if role == "column" else "column"
        region = next((holder for holder in _ancestors(name) if (holder, partner) in holders), "")
        regions.setdefault(region, []).append(name)
    return regions


def gathered(styles: Styles, regions: list[str]) -> Styles:
    """The styles with which all activations in these regions are whole."""
    changed = {}
    for name, style in styles.items():
        if not is_within(name, regions):
            changed[name] = style
        elif role_of(style) not in ("summed", "count"):
            changed[name] = GATHERED.get(role_of(style), style)
    return changed


def exact_styles(styles: Styles, modules: dict[str, nn.Module]) -> Styles:
    layers = {name: modules[name] for name, style in styles.items() if role_of(style) in SPLITTING}
    computed = [name for name, layer in layers.items() if computes_its_weight(layer)]
    needed_whole = {parameter for name in computed for parameter in layers[name].parameters()}
    whole = [name for name, layer in layers.items() if needed_whole.intersection(layer.parameters())]
    special = whole + [name for name, module in modules.items() if name and _torch.has_module_hooks(module)]

    regions = [
        region for region in regions_of(styles) if any(is_within(n, [region]) for n in special if n != region)
    ]
    styles = gathered(styles, regions)
    heads = [name for name, style in styles.items() if style in ("vocab", "vocab_loss")]
    if any(name in special or adapter_in(modules[name]) for name in heads):
        styles = _without(styles, "vocab_loss")
    blocks = [name for name, style in styles.items() if style == "sequence"]
    need_all_positions = [name for name, style in styles.items() if style in GATHERED.values()]
    need_all_positions += [name for name in special if _torch.has_backward_hooks(modules[name])]
    if any(is_within(name, blocks) for name in need_all_positions):
        styles = _without(styles, "sequence")

    exact: Styles = {}
    for name, style in styles.items():
        if name not in whole:
            exact |= _for_each_part(name, layers[name], style) if name in layers else {name: style}
    return exact


def _for_each_part(name: str, layer: nn.Module, style: str) -> Styles:
    """Of an adapter's two layers, the one that touches the split features is split as the base layer is."""
    adapter = adapter_in(layer)
    if adapter is None:
        return {name: style}
    touching = {"column": adapter.up, "row": adapter.down}.get(role_of(style), [])
    return {f"{name}.{part}": style for part in [adapter.base, *touching]}


def _without(styles: Styles, unwanted: str) -> Styles:
    return {name: style for name, style in styles.items() if style != unwanted}


def _ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]
