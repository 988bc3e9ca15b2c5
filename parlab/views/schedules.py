"""How schedules display themselves: simulated, or really run."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import Any

import plotly.graph_objects as go

from parlab._quantities import quantity
from parlab.schedules import Schedule, ScheduleRun, idle_by_cause, schedule, simulate
from parlab.schedules.breakdown import CAUSES
from parlab.schedules.definition import ScheduleLike
from parlab.schedules.simulator import Cost
from parlab.timeline.line import Timeline
from parlab.views import theme
from parlab.views.gantt import MAX_BARS, Panel, gantt
from parlab.views.notebook import preformatted

__all__ = ["compare_schedules", "predicted_and_measured"]


def compare_schedules(
    *schedules: ScheduleLike,
    forward: Cost = 1.0,
    backward_input: Cost = 1.0,
    backward_weight: Cost = 1.0,
    link: float = 0.0,
    highlight: int | None = None,
) -> go.Figure:
    """Simulated schedules on one time axis, with idle time by cause and activation memory below."""
    costs = forward, backward_input, backward_weight, link
    plans = [schedule(plan) for plan in schedules]
    lines = [simulate(plan, *costs) for plan in plans]
    top = max((peak for plan in plans for peak in plan.peak_activations), default=0)
    panels = [_memory(plan, line, top) for plan, line in zip(plans, lines, strict=True)]
    gaps = {}
    if sum(len(line.bars) for line in lines) <= MAX_BARS:
        for index, (plan, line) in enumerate(zip(plans, lines, strict=True)):
            pieces, shares = idle_by_cause(plan, *costs), dict.fromkeys(CAUSES, 0.0)
            for _, start, end, cause in pieces:
                shares[cause] += (end - start) / (line.ranks * line.makespan)
            causes = ", ".join(f"{cause} {share:.1%}" for cause, share in shares.items() if share)
            note = f"Idle in {line.name}: {causes or 'none'}. {line.note}".strip()
            lines[index] = replace(line, note=note)
            gaps[id(lines[index])] = pieces
    title = _finding(*lines) if len(lines) == 2 else None
    return gantt(*lines, title=title, panels=panels, highlight=highlight, idle=lambda line: gaps[id(line)])


def _finding(upper: Timeline, lower: Timeline) -> str:
    extra = lower.makespan / upper.makespan - 1 if upper.makespan else 0
    time = (
        f"{abs(extra):.1%} {'more' if extra > 0 else 'less'} time than" if round(extra, 3) else "as long as"
    )
    ours, theirs = max(lower.peak_activations), max(upper.peak_activations)
    memory = (
        "in the same memory"
        if ours == theirs
        else f"and holds {quantity(ours)} against {quantity(theirs, 'microbatches')}"
    )
    return f"{lower.name} takes {time} {upper.name}, {memory}"


def _memory(plan: Schedule, line: Timeline, top: float) -> Panel:
    series = {}
    for rank in range(plan.ranks) if plan.ranks <= 4 else (0, plan.ranks // 2, plan.ranks - 1):
        changes = [bar.start if bar.kind == "forward" else bar.end for bar in line.compute[rank]]
        held = dict(zip([0, *changes, line.makespan], [0, *plan.activations(rank), 0], strict=True))
        series[f"rank {rank}"] = list(held), list(held.values())
    return Panel(f"Activations held under {plan.name}", series, "microbatches", top=top)


def predicted_and_measured(
    trial: ScheduleRun, assumed: Timeline | None = None, link: float = 0.0, highlight: int | None = None
) -> list[Any]:
    """The measured timeline under the predicted one, and the difference by cause."""
    if assumed is None:
        third = sum(trial.durations.values()) / (3 * trial.schedule.ranks * trial.schedule.microbatches)
        assumed = simulate(trial.schedule, third, third, third, unit="s")
    name, causes = trial.schedule.name, trial.breakdown(assumed, link)
    chart = gantt(
        replace(assumed, name=f"{name}, predicted"),
        replace(trial.measured, name=f"{name}, really run"),
        title=f"{name}: {assumed.bubble:.1%} idle predicted, {trial.measured.bubble:.1%} measured",
        highlight=highlight,
    )
    points = [100 * share for share in causes.values()]
    first, *later = causes
    changes = points[1:]
    bars = theme.figure(
        "From the prediction to the measurement",
        "Each row gives the simulator one more thing that was measured, and shows how the bubble moves.",
        x="bubble (% of the ranks' time)",
        height=130,
        yaxis={"autorange": "reversed"},
        margin={"b": 50, "r": 60},
    ).add_bar(
        y=[*causes, "measured"],
        x=[*points, sum(points)],
        base=[0, *list(accumulate(points))[:-1], 0],
        text=[f"{points[0]:.1f}%", *map(_signed, changes), f"{sum(points):z.1f}%"],
        marker_color=[
            theme.GREY,
            *(theme.ALERT if change > 0 else theme.GREEN for change in changes),
            theme.BLUE,
        ],
        orientation="h",
        textposition="outside",
        cliponaxis=False,
        hovertext=[
            theme.hover(first, f"The bubble is {points[0]:.1f}% of the ranks' time."),
            *(
                theme.hover(cause, f"This moves the bubble by {_signed(change)} percentage points.")
                for cause, change in zip(later, changes, strict=True)
            ),
            theme.hover("measured", f"The bubble is {sum(points):z.1f}% of the ranks' time."),
        ],
        hoverinfo="text",
    )
    return [preformatted(repr(trial), alert=not trial.matches), chart, bars]


def _signed(change: float) -> str:
    """A change that rounds to nothing has no direction."""
    return f"{change:+.1f}" if round(change, 1) else "0.0"


def show_schedule(plan: Schedule) -> go.Figure:
    return compare_schedules(plan)


def show_trial(trial: ScheduleRun) -> list[Any]:
    return predicted_and_measured(trial)
