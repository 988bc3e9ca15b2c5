"""What the layers of one tensor-parallel region share: the input that entered it, and dropout's random numbers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup


class Region:
    """Column layers enter it and row layers leave it. Outside, every rank holds the same activations."""

    def __init__(self, group: ProcessGroup, by_sequence: bool = False) -> None:
        self.group = group
        self.rng = RngTracker(group.rank())
        # Outside such a region the ranks hold different positions, so their random numbers stay private.
        self.by_sequence = by_sequence
        self.sequence_length = 0
        self._entered: dict[Tensor, Tensor] = {}

    def enter(self, x: Tensor, f: Callable[[Tensor], Tensor]) -> Tensor:
        """`f(x)`, made just once for all the layers that read this x."""
        if not self.by_sequence:
            self.rng.go_private(x.device)
        if x not in self._entered:
            self._entered[x] = f(x)
        return self._entered[x]

    def leave(self, device: torch.device) -> None:
        self._entered.clear()
        if not self.by_sequence:
            self.rng.go_shared(device)


class RngTracker:
    """Dropout must drop the same values from activations that all ranks hold, or the copies drift apart,
    and different ones from each rank's own share, or every share would get the same mask.

    The ranks start from one seed. A private stream is seeded from that shared one, so recomputation,
    which rewinds the default generators, repeats both.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.private_seed = -1
        self.shared_state = torch.get_rng_state()

    def go_private(self, device: torch.device) -> None:
        generator = _default_generator(device)
        # Ask the generator and keep no flag: recomputation may stop half-way and rewind it.
        if generator.initial_seed() != self.private_seed:
            self.private_seed = int(torch.randint(2**62, (), device="cpu")) + self.rank
            self.shared_state = generator.get_state()
            generator.manual_seed(self.private_seed)

    def go_shared(self, device: torch.device) -> None:
        generator = _default_generator(device)
        if generator.initial_seed() == self.private_seed:
            generator.set_state(self.shared_state)


def keep_streams_through_adapter(
    wrapper: nn.Module, layers: list[nn.Module], rng: RngTracker, input_is_split: bool
) -> None:
    """An adapter drops values from its input after its base layer has entered or left the region."""
    inside, after = (rng.go_private, rng.go_shared) if input_is_split else (rng.go_shared, rng.go_private)
    wrapper.register_forward_pre_hook(lambda _, args: inside(args[0].device))
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: inside(output.device))
    wrapper.register_forward_hook(lambda _, __, output: after(output.device))


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]
