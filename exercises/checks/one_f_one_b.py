"""The 1F1B schedule."""

import parlab
from parlab.course.schedule_answers import check_schedules

LESSON = "07"
HINTS = [
    "The list has three parts. The warm-up has only forward passes. The steady state has one forward and one "
    "backward pass in turn. The cool-down has the backward passes that are left.",
    "The last rank needs no warm-up, because it can run a backward pass at once. Each earlier rank needs one more "
    "forward pass, so that it has work until its first gradient arrives.",
    "The warm-up has `min(p - 1 - rank, m)` passes. In the steady state, forward pass `warm_up + i` is followed by "
    "backward pass `i`.",
]
MISTAKES = {
    "all_forwards_first": "All the forward passes come first, which is GPipe. It is as fast, but it holds all m "
    "microbatches. Start the backward passes as soon as every later stage has a microbatch.",
    "warm_up_not_capped": "With few microbatches, the warm-up runs forward passes for some that do not exist. It "
    "cannot have more than m passes.",
    "no_cool_down": "The cool-down is missing: the list ends with the last forward pass and one backward pass. The "
    "microbatches that are still in flight need their backward passes too.",
    "no_warm_up": "Every rank waits for a microbatch's gradient before it starts the next, so only one rank works at "
    "a time. Begin with a warm-up, which runs one forward pass for each later stage.",
}
SIZES = [(3, 5), (4, 8), (5, 5), (1, 3), (4, 2), (6, 1)]


def check(trial):
    check_schedules(trial, SIZES, judge, explain)


def judge(trial, plan, size):
    p, m = plan.ranks, plan.microbatches
    trial.require("valid", plan.chunks == 1 and not plan.splits_backward, "Use only F and B, on one stage.")
    rank = max(range(p), key=lambda rank: plan.peak_activations[rank] + rank)
    held = plan.peak_activations[rank]
    if not trial.require("memory", held <= p - rank, f"{size} rank {rank} holds {held:g}, not {p - rank}."):
        trial.blame("all_forwards_first", when=m > p and plan.peak_activations == [m] * p)
    bubble, best = parlab.simulate(plan).bubble, (p - 1) / (m + p - 1)
    if not trial.require("bubble", bubble < best + 1e-9, f"{size} it is {bubble:.1%}, not {best:.1%}."):
        trial.blame("no_warm_up", when=max(plan.peak_activations) == 1)


def explain(trial, error, first_row, p, m, works_with_many):
    fault, actions = getattr(error, "fault", ""), getattr(error, "actions", ())
    if m < p - 1 and works_with_many:
        trial.blame("warm_up_not_capped", when=str(first_row).count("F") > m)
    elif fault == "missing" and m > p and all(kind == "B" for _, kind, _ in actions):
        trial.blame("no_cool_down", when=[action.kind for action in error.rows[0][-2:]] == ["F", "B"])
