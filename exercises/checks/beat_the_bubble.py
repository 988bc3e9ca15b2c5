"""A third of 1F1B's idle time, in 1F1B's memory."""

from itertools import pairwise

import parlab
from parlab.course.schedule_answers import check_schedules

LESSON = "08"
HINTS = [
    "Start from 1F1B, with an I and a W in place of each B. Draw it with `parlab.simulate`. Where are the gaps that "
    "remain, and which work could fill them?",
    "During the cool-down, each rank waits for an I from the next rank. That rank should run its I passes first, "
    "and postpone its W passes until it has nothing else to do.",
    "Under 1F1B, rank r holds only p − r microbatches, so it has room to postpone r of its W passes. After I number "
    "i, run W number i − r. Run the remaining ones at the end.",
]
MISTAKES = {
    "backward_not_split": "Every backward pass is a whole B, so each gradient is sent only after the weight "
    "gradient, which no other stage needs. Split B into an I and a W.",
    "weights_straight_after": "Each W directly follows its I. The gradient is sent sooner, which helps. But during "
    "the cool-down, the next I still waits behind a W. Postpone some W passes to the end of the step.",
    "all_weights_last": "All the W passes wait until the end, and each keeps half a microbatch until then. So the "
    "memory grows with m. Postpone only a fixed number of them, and after that run one W for each I.",
}
SIZES = [(3, 7), (4, 8), (4, 16), (6, 12)]


def check(trial):
    check_schedules(trial, SIZES, judge)


def judge(trial, plan, size):
    p, m = plan.ranks, plan.microbatches
    trial.require("valid", plan.chunks == 1, "Each rank holds one stage here.")
    kinds = ["".join(action.kind for action in row) for row in plan.rows]
    held = max(plan.peak_activations)
    if not trial.require("memory", held <= p, f"{size} a rank holds {held:g} microbatches, not {p}."):
        trial.blame("all_weights_last", when=all(row.endswith("W" * m) for row in kinds))
    bubble, target = parlab.simulate(plan).bubble, (p - 1) / (3 * m + p - 1)
    if not trial.require("bubble", bubble < target + 1e-9, f"{size} it is {bubble:.1%}, not {target:.1%}."):
        after_an_i = {second for row in kinds for first, second in pairwise(row) if first == "I"}
        trial.blame("backward_not_split", when=not plan.splits_backward)
        trial.blame("weights_straight_after", when=after_an_i == {"W"})
