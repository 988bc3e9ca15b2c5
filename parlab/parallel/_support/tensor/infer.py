"""What can be split in a model, going by its structure: for one with no plan, and round a plan of transformers'."""

from __future__ import annotations

from torch import Tensor, nn

from parlab.parallel._support.tensor.exact import Styles, is_within, role_of
from parlab.parallel._support.tensor.kinds import computes_its_weight, features, is_linear, is_lookup


def likely_regions(model: nn.Module) -> dict[str, list[str]]:
    """Each module that holds two or more linear layers itself, with their names."""
    layers: list[str] = []
    regions: dict[str, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name and not is_within(name, layers[-1:]) and is_linear(module):
            layers.append(name)
            regions.setdefault(name.rpartition(".")[0], []).append(name)
    return {region: names for region, names in regions.items() if len(names) > 1}


def likely_vocabulary(model: nn.Module) -> Styles:
    """The model's last linear layer and an embedding, if the layer has an output for each of its tokens."""
    modules = dict(model.named_modules())
    linears = [name for name, module in modules.items() if name and is_linear(module)]
    if not linears:
        return {}
    head = next(name for name in linears if is_within(linears[-1], [name]))
    _, outputs = features(modules[head])
    for name, module in modules.items():
        if isinstance(module, nn.Embedding) and module.num_embeddings == outputs:
            return {name: "vocab", head: "vocab"}
    return {}


def with_tied_embeddings(model: nn.Module, styles: Styles) -> Styles:
    """An output layer that shares its weight with an embedding is split by token, and so is the embedding."""
    modules = dict(model.named_modules(remove_duplicate=False))
    styles = dict(styles)
    for name, module in modules.items():
        if isinstance(module, nn.Embedding):
            held = set(module.parameters())
            heads = [
                other for other in styles if other in modules and held & set(modules[other].parameters())
            ]
            if heads:
                styles |= dict.fromkeys([name, *heads], "vocab")
    return styles


def splittable(model: nn.Module, styles: Styles, ranks: int) -> Styles:
    """`styles` without the layers that must stay whole: those too small, and those tied to one that differs."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: style for name, style in styles.items() if role_of(style) not in ("summed", "count")}
    able = {name: style for name, style in layers.items() if _can_split(modules[name], style, ranks)}
    uses: dict[Tensor, set[str | None]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders = [name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)]
        uses.setdefault(parameter, set()).add(next((able[each] for each in holders if each in able), None))
    kept = {name for name in able if all(len(uses[p]) == 1 for p in modules[name].parameters())}
    return {name: style for name, style in styles.items() if name in kept or name not in layers}


def _can_split(module: nn.Module, style: str, ranks: int) -> bool:
    if style in ("sequence", "vocab_loss"):
        return True
    if isinstance(module, nn.Embedding):
        is_plain = not (module.max_norm or module.sparse or module.scale_grad_by_freq)
        return is_plain and is_lookup(module) and module.num_embeddings >= ranks
    if not is_linear(module):
        return False
    if computes_its_weight(module):
        return style != "vocab"  # it stays whole, and exact.py sees to the rest of its region
    inputs, outputs = features(module)
    return "=" in style or (inputs if style.startswith("row") else outputs) >= ranks
