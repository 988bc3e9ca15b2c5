"""What an exercise's `check(trial)` works with: run the answer, judge it by criteria, name its mistake."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

from parlab import ranks as launcher
from parlab.errors import DeadlockError, MachineError, MismatchError, ParlabError, RankError
from parlab.ranks.resources import usable_cpus

CPU_SECONDS = 2.0  # a rank's own processor time, which a busy machine does not use up
WALL_SECONDS = 30.0  # for an answer that sleeps
MEMORY_BYTES = 2e9
UNWRITTEN = "This is not written yet."
# What a rank raises because of its code alone, on any machine.
_ANSWERS_OWN = {
    *("NotImplementedError", "EndlessLoop", "AssertionError", "AttributeError", "IndexError", "KeyError"),
    *("NameError", "TypeError", "UnboundLocalError", "ZeroDivisionError"),
}


class Criterion(NamedTuple):
    name: str
    passed: bool
    detail: str = ""


class EndlessLoop(BaseException):
    """Not an Exception, so that the answer's own `except` lets it through."""


class ExerciseTrial:
    def __init__(
        self,
        answer: Any,
        explanations: Mapping[str, str],
        memory: float = MEMORY_BYTES,
        seconds: float = CPU_SECONDS,
        on_progress: Callable[[str], None] | None = None,
    ) -> None:
        self._answer, self._explanations, self._memory = answer, explanations, memory
        self._seconds, self._on_progress = seconds, on_progress
        self.criteria: dict[str, Criterion] = {}
        self.mistakes: dict[str, str] = {}
        self.doubt = ""  # the cause of a failure that a passing fault of the machine could also explain

    @property
    def answer(self) -> Any:
        """To pass to other processes, as an argument of `parlab.dry_run`. Under the grader it opens only there."""
        return self._answer

    def run(
        self,
        probe: Callable[..., Any],
        *args: Any,
        ranks: int = 3,
        transport: Any = "gloo",
        seconds: float | None = None,
    ) -> launcher.Run:
        """Call `probe(answer, *args)` on CPU ranks. If they hang or crash, the error ends the check."""
        seconds = seconds or self._seconds
        timeout = WALL_SECONDS + seconds * max(1, ranks / usable_cpus())
        launcher.preload(__name__)
        try:
            return launcher.run(
                _guarded, probe, self._answer, args, seconds, self._memory,
                ranks=ranks, device="cpu", transport=transport, timeout=timeout, quiet=True,
                on_report=self._hear,
            )  # fmt: skip
        except (DeadlockError, MismatchError, MachineError):
            raise
        except Exception as error:
            cause = error.cause if isinstance(error, RankError) else type(error).__name__
            if type(error) is ParlabError or (cause == "exit" and getattr(error, "rank", 0) is None):
                raise _trouble(error) from None  # the ranks never started, or their host has gone
            if cause not in _ANSWERS_OWN:
                _try_machine(ranks, transport)
                self.doubt = cause
            raise

    def progress(self, words: str) -> None:
        """Say what a long check is doing. Inside a probe, `parlab.ranks.report(words)` does the same."""
        if self._on_progress:
            self._on_progress(" ".join(words.split())[:100])

    def _hear(self, rank: int, value: Any) -> None:
        if isinstance(value, str):
            self.progress(value)

    def call(self, probe: Callable[..., Any], *args: Any, seconds: float | None = None) -> Any:
        """What `probe(answer, *args)` returns, in one process of its own."""
        return self.run(probe, *args, ranks=1, seconds=seconds).results[0]

    def require(self, name: str, holds: Any, otherwise: str, mistake: str = "") -> bool:
        """Judge a criterion. One that is judged again keeps its first failure."""
        if name not in self.criteria or self.criteria[name].passed:
            self.criteria[name] = Criterion(name, bool(holds), "" if holds else otherwise)
        if mistake and not holds:
            self.blame(mistake)
        return bool(holds)

    def compare(self, name: str, got: Any, want: Any, /, **suspects: Any) -> bool:
        """Require two results, lists by rank, to agree. `suspects` holds what each known mistake would give."""
        found = difference(got, want)
        if found:
            for mistake, result in suspects.items():
                if not difference(got, result):
                    self.blame(mistake)
                    break
        return self.require(name, not found, found)

    def blame(self, mistake: str, when: Any = True, **numbers: Any) -> None:
        """Name one of the check's MISTAKES. `numbers` fill the {places} in its explanation."""
        if when:
            text = self._explanations[mistake]
            self.mistakes.setdefault(mistake, text.format(**numbers) if numbers else text)

    def unwritten(self, name: str = "runs") -> None:
        self.require(name, False, UNWRITTEN)

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A hang or crash inside fails the criterion `name`, and the check goes on after the block."""
        try:
            yield
        except MachineError:
            raise
        except ParlabError as error:
            if re.search(
                r"raise NotImplementedError.*\nNotImplementedError|^NotImplementedError$", str(error), re.M
            ):
                self.unwritten(name)
            else:
                ours = r'(?m)^  File ".*(/course/trial|/checks/\w+)\.py", line .*\n(    .*\n)*'
                self.require(name, False, re.sub(ours, "", f"{type(error).__name__}: {error}"))


def require_ranks() -> None:
    """Raise if this machine cannot start ranks. During a check, that would be taken for the answer's fault."""
    launcher.Ranks(1, device="cpu", transport="gloo").close()


def _try_machine(ranks: int, transport: Any) -> None:
    """After a failure, the same ranks do something that cannot be wrong."""
    try:
        launcher.run(_meet, ranks=ranks, device="cpu", transport=transport, timeout=60, quiet=True)
    except Exception as error:
        raise _trouble(error) from None


def _meet() -> None:
    import torch

    torch.distributed.all_reduce(torch.ones(1))


def _trouble(error: Exception) -> MachineError:
    return MachineError(f"This machine could not run the check, so the answer was not judged: {error}")


def difference(got: Any, want: Any, where: str = "", rtol: float = 1e-5, atol: float = 1e-7) -> str:
    """The first difference between nested lists, dicts, tensors and numbers, in words; empty if there is none."""
    import torch

    place = where or "The result"
    if isinstance(want, dict | list | tuple):
        if not isinstance(got, dict if isinstance(want, dict) else list | tuple) or len(got) != len(want):
            return f"{place} is {got!r:.80}, but should be a {type(want).__name__} of {len(want)}."
        for key in want if isinstance(want, dict) else range(len(want)):
            item = got.get(key) if isinstance(got, dict) else got[key]
            if isinstance(want, dict):
                inner = f"{where.removesuffix(' the result')} {key}".strip()
            else:
                inner = f"{where}[{key}]" if where else f"On rank {key}, the result"
            if found := difference(item, want[key], inner, rtol, atol):
                return found
        return ""
    if not all(isinstance(value, torch.Tensor | Number) for value in (got, want)):
        same = type(got) is type(want) and got == want
        return "" if same else f"{place} is {got!r:.80}, but should be {want!r:.80}."
    ours, theirs = (torch.as_tensor(value, dtype=torch.float64).detach() for value in (got, want))
    if ours.shape != theirs.shape:
        return f"{place} has the shape {tuple(ours.shape)}, but should have {tuple(theirs.shape)}."
    wrong = ~torch.isclose(ours, theirs, rtol, atol)
    if not wrong.any():
        return ""
    first = tuple(wrong.nonzero()[0].tolist())
    count = f" differs in {int(wrong.sum())} of {wrong.numel()} elements: {list(first)}" if first else ""
    return f"{place}{count} is {ours[first].item():.7g}, but should be {theirs[first].item():.7g}."


def limit_memory(extra: float) -> None:
    """Let this process grow by `extra` bytes at most, where the system allows such a limit."""
    import resource  # Windows has none, and its quizzes load this module too

    import psutil

    with contextlib.suppress(ValueError, OSError):
        most = int(psutil.Process().memory_info().vms + extra)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def _guarded(probe: Callable[..., Any], answer: Any, args: Any, seconds: float, memory: float) -> Any:
    import torch

    def stop(*_: Any) -> None:
        raise EndlessLoop(
            f"still running after {seconds:g} s of processor time. Look for a loop that never ends."
        )

    if any(part is None or part is ... for part in (answer if type(answer) is tuple else [answer])):
        raise NotImplementedError
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.default_generator.manual_seed(torch.distributed.get_rank())
    limit_memory(memory)
    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        return probe(answer, *args)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
