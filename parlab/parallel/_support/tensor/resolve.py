"""From the plan that was given, or from none, to the plan that the ranks apply.

A plan in parlab's styles is followed or refused. Any other is completed by trial, one kind of region at a time.
Where no split passes the trial, the region's weights are still split and its activations stay whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from parlab import _torch
from parlab._threads import few_threads
from parlab.parallel._support.calls import call
from parlab.parallel._support.nested import tensor_leaves, tensors_in
from parlab.parallel._support.stand_ins import LARGE, device_of, is_too_large, samples_of, stand_ins
from parlab.parallel._support.tensor.exact import SPLITTING, Styles, gathered, is_within, regions_of, role_of
from parlab.parallel._support.tensor.foreign import is_foreign, read_foreign
from parlab.parallel._support.tensor.infer import (
    likely_regions,
    likely_vocabulary,
    splittable,
    with_tied_embeddings,
)
from parlab.parallel._support.tensor.plan import Plan, match_plan, read_plan
from parlab.parallel._support.tensor.search import Call, Search
from parlab.parallel._support.tensor.trial import Trial, Untried, Wrong


@few_threads()
def resolve_plan(model: nn.Module, plan: Plan | None, ranks: int, inputs: Any = None) -> Styles:
    """A plan in parlab's styles, by full names. Raises ValueError, with the reason, if there can be none."""
    is_given = plan is not None and not is_foreign(plan)
    if plan is None:
        styles = likely_vocabulary(model)
    elif is_given:
        read_plan(model, plan, ranks)
        styles = match_plan(model, plan)
    else:
        styles = _unpaired_gathered(read_foreign(model, plan))
    regions = likely_regions(model) if plan is None else regions_of(styles)
    try:
        with _bench(model, ranks, inputs, {name: _kind(model, name, styles) for name in regions}) as bench:
            return _follow(bench, styles) if is_given else _complete(bench, styles, regions)
    except Wrong as reason:
        raise ValueError(f"tp_plan cannot be right: {reason}") from None


class _Bench:
    """A model that is ready for trials: one sample that it runs on, and a search for each kind of region."""

    def __init__(self, model: nn.Module, ranks: int, kinds: dict[str, Hashable]) -> None:
        self.model, self.ranks, self.kinds = model, ranks, kinds
        self.sample: Any = None
        self.trainable: set[Tensor] = set()
        self.searches: dict[Hashable, Search] = {}
        self.can_try_whole = False
        self._found: dict[Hashable, Styles | None] = {}

    def load(self, sample: Any, trainable: set[Tensor], whole: bool) -> None:
        """Run the model on `sample`, to see what its regions are handed. Unless `whole`, stop early."""
        calls: dict[Hashable, Call] = {}
        seen = 0

        def note(kind: Hashable, region: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            nonlocal seen
            if kind not in calls:
                with suppress(Exception):  # arguments that cannot be copied
                    calls[kind] = Call(region, args, kwargs)
            seen += sum(parameter.numel() for parameter in region.parameters())
            if not whole and (len(calls) == len(set(self.kinds.values())) or seen > 16 * LARGE):
                raise _Enough

        with ExitStack() as undo, suppress(_Enough):
            for name, kind in self.kinds.items():
                region = self.model.get_submodule(name)
                hook = region.register_forward_pre_hook(partial(note, kind), prepend=True, with_kwargs=True)
                undo.enter_context(hook)
            if whole or self.kinds:
                self._run(sample)
        self.sample, self.trainable, self.can_try_whole = sample, trainable, whole
        for kind, found in calls.items():
            with suppress(Exception):  # a region that cannot be run alone
                self.searches[kind] = Search(found, self.ranks, trainable)

    def find(self, region: str, look: Callable[[Search], Styles | None]) -> Styles | None:
        """What `look` finds for the first region of this one's kind, under this one's names."""
        kind = self.kinds[region]
        if kind not in self._found:
            self._found[kind] = look(self.searches[kind]) if kind in self.searches else None
        found = self._found[kind]
        return found and {f"{region}.{name}".lstrip("."): style for name, style in found.items()}

    def try_whole(self, styles: Styles) -> None:
        cuts = read_plan(self.model, styles, self.ranks)
        if self.can_try_whole:
            sources: dict[Tensor, str] = {
                p: n for n, p in self.model.named_parameters() if p in self.trainable
            }
            trial = Trial(self.model, cuts, self.ranks, partial(self._run, self.sample), sources)
            with suppress(Untried):
                trial.run(sorted({0, self.ranks - 1}))

    def _run(self, sample: Any) -> list[Tensor]:
        output = call(self.model, _torch.tree_map_only(Tensor, Tensor.clone, sample))
        return tensor_leaves(output) or list(tensors_in(output, depth=1))


class _Enough(Exception):
    pass


@contextmanager
def _bench(model: nn.Module, ranks: int, inputs: Any, kinds: dict[str, Hashable]) -> Iterator[_Bench]:
    bench, whole = _Bench(model, ranks, kinds), not is_too_large(model)
    # A model may insist on its own 16 bits.
    for widen in () if inputs is None else (True, False) if whole else (True,):
        for sample in samples_of(inputs, device_of(model), widen):
            with stand_ins(model, widen) as trainable:
                try:
                    bench.load(sample, trainable, whole)
                except Exception:
                    continue
                yield bench
                return
    yield bench  # the model fails even when whole, and the ranks will show how


def _follow(bench: _Bench, styles: Styles) -> Styles:
    """A plan in our styles gains only the counts that its regions need."""
    styles = dict(styles)
    for region in bench.kinds:
        found = bench.find(region, partial(Search.completed, styles=_inside(styles, region)))
        if not found and not bench.can_try_whole and (search := bench.searches.get(bench.kinds[region])):
            search.explain(_inside(styles, region))
        styles = (found or {}) | styles
    return _first_to_pass(bench, [styles, _hooked_left_whole(bench.model, styles)])


def _complete(bench: _Bench, roles: Styles, regions: dict[str, list[str]]) -> Styles:
    model = bench.model
    styles = {name: role for name, role in roles.items() if role not in ("column", "row")}
    for region, layers in regions.items():
        given = {name: roles[name] for name in layers if name in roles}
        names = list(_inside(dict.fromkeys(layers, ""), region))
        found = bench.find(region, partial(_best, names, _inside(given, region)))
        styles |= found or gathered(given, [region])
    styles = with_tied_embeddings(model, styles)
    if not splittable(model, styles, bench.ranks):
        raise ValueError(
            f"tp={bench.ranks} needs to know how to split {type(model).__name__}. "
            'Give a plan, such as tp_plan={"*.up": "column", "*.down": "row"}.'
        )
    # From the fastest to the safest. The model may read its embedding's weight itself, for example.
    safe = gathered(styles, [""])
    choices = [styles, _without_vocabulary(styles), safe, _without_vocabulary(safe)]
    choices.append(_hooked_left_whole(model, styles))
    return _first_to_pass(bench, (splittable(model, choice, bench.ranks) for choice in choices))


def _first_to_pass(bench: _Bench, choices: Iterable[Styles]) -> Styles:
    tried: list[Styles] = []
    reasons: list[Exception] = []
    for styles in choices:
        if styles and styles not in tried:
            tried.append(styles)
            try:
                bench.try_whole(styles)
                return styles
            except (Wrong, ValueError) as reason:
                reasons.append(reason)
    raise reasons[0]


def _hooked_left_whole(model: nn.Module, styles: Styles) -> Styles:
    """For hooks that read their layer's weight."""
    hooked = [name for name, module in model.named_modules() if _torch.has_module_hooks(module)]
    layers = [name for name in hooked if role_of(styles.get(name, "")) in SPLITTING]
    if not layers:
        return styles
    regions = [region for region, names in regions_of(styles).items() if set(names) & set(layers)]
    kept = {
        name: style
        for name, style in gathered(styles, regions).items()
        if name not in layers and style not in ("vocab_loss", "sequence")
    }
    return splittable(model, kept, 1)


def _unpaired_gathered(roles: Styles) -> Styles:
    """A column with no row beside it, such as an output layer, has to gather its output."""
    for region, layers in regions_of(roles).items():
        given = {name: roles[name] for name in layers}
        if len(set(given.values())) == 1:
            roles = roles | gathered(given, [region])
    return roles


def _best(layers: list[str], roles: Styles, search: Search) -> Styles | None:
    roles = roles or search.roles(layers)
    return roles and (search.best_styles(roles) or gathered(roles, [""]))


def _without_vocabulary(styles: Styles) -> Styles:
    return {name: style for name, style in styles.items() if style not in ("vocab", "vocab_loss")}


def _inside(styles: Styles, region: str) -> Styles:
    """The styles within a region, by their names there, without those that concern the whole model."""
    start = len(region) + 1 if region else 0
    return {
        name[start:]: style
        for name, style in _without_vocabulary(styles).items()
        if name != region and is_within(name, [region]) and style != "sequence"
    }


def _kind(model: nn.Module, name: str, styles: Styles) -> Hashable:
    """Regions of one kind are split alike, so only the first of each is searched."""
    region = model.get_submodule(name)
    parts = [(key, type(part), _torch.has_module_hooks(part)) for key, part in region.named_modules()]
    weights = [(key, p.shape, p.requires_grad) for key, p in region.named_parameters()]
    return (*parts, *weights, *_inside(styles, name).items())
