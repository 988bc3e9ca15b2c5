"""Finding by trial how one region, such as an attention or an MLP, can be split.

Its sizes suggest a few ways to split its columns, and a few of its counts that may have to shrink.
Each is tried on the region alone, with the arguments that the model handed it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import combinations, islice, product
from typing import Any

from torch import Tensor, nn

from parlab.parallel._support.nested import tensors_in
from parlab.parallel._support.tensor.counts import counts_in, with_counts
from parlab.parallel._support.tensor.exact import Styles
from parlab.parallel._support.tensor.kinds import features
from parlab.parallel._support.tensor.plan import Cut, read_plan
from parlab.parallel._support.tensor.trial import Trial, Untried, Wrong

MOST_TRIALS = 64  # of counts, for one way to split a region


class Call:
    """A module's arguments, kept so that it can be called again. It may change them, as it does a cache."""

    def __init__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.module = module
        tensors = tensors_in((args, kwargs))
        leaves = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in tensors}
        self.tensors = list(leaves.values())
        self.arguments = copy.deepcopy((args, kwargs), dict(leaves))

    def __call__(self) -> list[Tensor]:
        """Only the first result. The others, such as attention weights, may be shares."""
        args, kwargs = copy.deepcopy(self.arguments, {id(tensor): tensor.clone() for tensor in self.tensors})
        return list(islice(tensors_in(self.module(*args, **kwargs)), 1))


class Search:
    """Names here are relative to the region."""

    def __init__(self, call: Call, ranks: int, trainable: set[Tensor]) -> None:
        self.call, self.region, self.ranks = call, call.module, ranks
        self.sources: dict[Tensor, str] = {p: n for n, p in self.region.named_parameters() if p in trainable}
        self.sources |= {tensor: "an input" for tensor in call.tensors if tensor.requires_grad}
        self.result = call()[0].detach()

    @cached_property
    def counts(self) -> dict[str, int]:
        """The region's counts on which its result depends."""
        counts = counts_in(self.region)
        return {name: value for name, value in counts.items() if value > 1 and self._matters(name, value)}

    def _matters(self, name: str, value: int) -> bool:
        with suppress(Exception), with_counts(self.region, {name: value + 1}):
            return not self.call()[0].nan_to_num().equal(self.result.nan_to_num())
        return True

    def roles(self, layers: list[str]) -> Styles:
        """The layers that read the same input as the first one are columns, and the next one is their row."""
        inputs: dict[str, Tensor] = {}

        def note(name: str, _: nn.Module, args: tuple) -> None:
            inputs.setdefault(name, args[0])

        with ExitStack() as undo:
            for name in layers:
                undo.enter_context(
                    self.region.get_submodule(name).register_forward_pre_hook(partial(note, name))
                )
            self.call()
        columns = [name for name, x in inputs.items() if x is next(iter(inputs.values()))]
        others = [name for name in inputs if name not in columns]
        return dict.fromkeys(columns, "column") | {others[0]: "row"} if others else {}

    def best_styles(self, roles: Styles) -> Styles | None:
        """Styles for these columns and rows that need no communication in between, if there are any."""
        for styles in self._ways_to_cut(roles):
            if found := self.completed(styles, adopt=True):
                return found
        return None

    def completed(self, styles: Styles, adopt: bool = False) -> Styles | None:
        """`styles` with the counts that it needs, and with `adopt` the parameters that it must sum."""
        try:
            cuts = read_plan(self.region, styles, self.ranks)
        except ValueError:
            return None
        for counts in islice(self._counts_to_try(cuts), MOST_TRIALS):
            changes = {name: Cut("count", count=value) for name, value in counts.items()}
            trial = Trial(self.region, changes | cuts, self.ranks, self.call, self.sources, adopt)
            try:
                trial.run(sorted({0, 1, self.ranks // 2, self.ranks - 1}))
            except (Wrong, Untried):
                continue
            found = {name: f"count={value}" for name, value in counts.items()}
            return found | styles | dict.fromkeys(trial.adopted, "summed")
        return None

    def explain(self, styles: Styles) -> None:
        """Raise the trial's reason against `styles`."""
        cuts = read_plan(self.region, styles, self.ranks)
        with suppress(Untried):
            Trial(self.region, cuts, self.ranks, self.call, self.sources).run([0, self.ranks - 1])

    def _ways_to_cut(self, roles: Styles) -> Iterator[Styles]:
        sizes = {name: features(self.region.get_submodule(name)) for name in roles}
        columns = {name: sizes[name][1] for name, role in roles.items() if role == "column"}
        inner = next(sizes[name][0] for name, role in roles.items() if role == "row")
        yield roles
        parts = {name: width // inner for name, width in columns.items() if width % inner == 0}
        if fused := {name: f"fused={count}" for name, count in parts.items() if count > 1}:
            yield roles | fused
        # A region keeps the size of a head, or the number of heads, as one of its counts.
        divisors = [count for count in self.counts.values() if inner % count == 0]
        for size in dict.fromkeys([*divisors, *(inner // count for count in divisors)]):
            if all(width % size == 0 for width in columns.values()):
                yield roles | {
                    name: _by_heads(width // size, inner // size) for name, width in columns.items()
                }

    def _counts_to_try(self, cuts: dict[str, Cut]) -> Iterator[dict[str, int]]:
        """The fewest changes first, so that a number which only happens to divide, such as a window, stays."""
        sections = [section for cut in cuts.values() if cut.style == "column" for section in cut.sections]
        if not sections:
            yield {}
            return
        copies = max(section.copies(self.ranks) for section in sections)
        # With copied key-value heads, each serves fewer queries. Attention may need that number only for
        # a batch with padding, so the trial cannot be relied on to ask for it.
        groups = {
            name: value // copies
            for name, value in counts_in(self.region).items()
            if copies > 1 and value % copies == 0 and name.endswith(("groups", "n_rep"))
        }
        starts = [groups, {}] if groups else [{}]
        yield from starts
        divisors = sorted({self.ranks, self.ranks // copies, copies} - {1})
        options = {
            name: [value // divisor for divisor in divisors if value % divisor == 0]
            for name, value in self.counts.items()
        }
        options = {name: values for name, values in options.items() if values}
        for length in range(1, len(options) + 1):
            for names, start in product(combinations(options, length), starts):
                for values in product(*(options[name] for name in names)):
                    yield start | dict(zip(names, values, strict=True))


def _by_heads(heads: int, query_heads: int) -> str:
    if heads < query_heads:
        return f"kv_heads={heads}"
    kv_heads, odd = divmod(heads - query_heads, 2)
    return f"qkv={query_heads},{kv_heads},{kv_heads}" if kv_heads and not odd else f"heads={heads}"
