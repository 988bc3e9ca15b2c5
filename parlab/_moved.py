"""Import paths of earlier releases, so that saved notebooks and scripts keep working. Rows are never removed."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

MODULES = {
    "parlab.comm.choice": "parlab.comm.transports.choice",
    "parlab.comm.cuda": "parlab.gpu.cuda",
    "parlab.comm.deadlock": "parlab.comm.diagnosis.deadlock",
    "parlab.comm.engine.strict": "parlab.comm.diagnosis.single_queue",
    "parlab.comm.engine.transport": "parlab.comm.transports.shared_memory",
    "parlab.comm.install": "parlab.comm.backend.install",
    "parlab.comm.journal": "parlab.comm.diagnosis.journal",
    "parlab.comm.marks": "parlab.comm.recording.annotate",
    "parlab.comm.matching": "parlab.comm.diagnosis.matching",
    "parlab.comm.recorder": "parlab.comm.recording.recorder",
    "parlab.comm.seam": "parlab.comm.backend.interceptor",
    "parlab.comm.sites": "parlab.comm.recording.call_sites",
    "parlab.comm.stock": "parlab.comm.transports.stock",
    "parlab.comm.tap": "parlab.comm.backend.passive",
    "parlab.comm.transport": "parlab.comm.transports.base",
    "parlab.course.certificate": "parlab.course.grading.certificate",
    "parlab.course.certificate_page": "parlab.course.grading.certificate_page",
    "parlab.course.forms": "parlab.course.quizzes.forms",
    "parlab.course.gradebook": "parlab.course.grading.gradebook",
    "parlab.course.numeric": "parlab.course.syllabus.numeric",
    "parlab.course.questions": "parlab.course.syllabus.questions",
    "parlab.course.quizzing": "parlab.course.quizzes.quizzing",
    "parlab.course.regrading": "parlab.course.grading.regrading",
    "parlab.course.submissions": "parlab.course.grading.submissions",
    "parlab.models.llama": "parlab.models.hub",
    "parlab.parallel.pipeline_links": "parlab.parallel.pipeline.p2p",
    "parlab.parallel.pipeline_split": "parlab.parallel.pipeline.split_backward",
    "parlab.parallel.pipeline_stages": "parlab.parallel.pipeline.stages",
    "parlab.parallel.placement": "parlab.parallel._support.shard",
    "parlab.parallel.runner": "parlab.parallel._support.data.runner",
    "parlab.parallel.tensor_layers": "parlab.parallel.tensor.layers",
    "parlab.parallel.tensor_ops": "parlab.parallel.tensor.ops",
    "parlab.parallel.tensor_plan": "parlab.parallel._support.tensor.plan",
    "parlab.parallel.tensor_region": "parlab.parallel._support.tensor.region",
    "parlab.parallel.tensor_trial": "parlab.parallel._support.tensor.trial",
    "parlab.parallel.weights": "parlab.parallel._support.weights",
    "parlab.planner.job": "parlab.planner.workload",
    "parlab.planner.runs": "parlab.planner.table",
    "parlab.ranks.launch": "parlab.ranks.processes",
    "parlab.ranks.link": "parlab.ranks.channel",
    "parlab.ranks.rank": "parlab.ranks.worker",
    "parlab.ranks.script": "parlab.scripts.running",
    "parlab.schedules.account": "parlab.schedules.breakdown",
    "parlab.schedules.bill": "parlab.schedules.cost",
    "parlab.schedules.plan": "parlab.schedules.definition",
    "parlab.training.cluster": "parlab.training.torchrun",
    "parlab.training.fit": "parlab.training.validate",
    "parlab.training.launch": "parlab.training.api",
    "parlab.training.rank": "parlab.training.trainer",
    "parlab.training.serving": "parlab.serving",
    "parlab.training.trial": "parlab.experiments.schedules",
    "parlab.views.magic": "parlab.ranks.magic",
}

# Names that left a module, or were renamed in it. The module is given by its path of today.
NAMES: dict[str, dict[str, str]] = {
    "parlab.course.grading.submissions": {
        "Submission": "parlab.course.grading.submissions:LearnerSubmission"
    },
    "parlab.course.material": {"refresh": "parlab.course.copying:refresh"},
    "parlab.course.quizzes.quizzing": {
        "Prediction": "parlab.course.quizzes.predicting:Prediction",
        "predict": "parlab.course.quizzes.predicting:predict",
    },
    "parlab.course.syllabus.questions": {"read_questions": "parlab.course.syllabus.quiz_file:read_questions"},
    "parlab.ranks": {"run_script": "parlab.scripts:run_script"},
    "parlab.schedules": {"Trial": "parlab.schedules:ScheduleRun"},
    "parlab.schedules.breakdown": {"Trial": "parlab.schedules:ScheduleRun"},
    "parlab.course.trial": {"Trial": "parlab.course.trial:ExerciseTrial"},
    "parlab.planner.compute": {"Work": "parlab.planner.compute:LayerTime"},
    "parlab.planner.hardware": {"Cost": "parlab.planner.hardware:CommCost"},
    "parlab.planner.search": {"Plan": "parlab.planner.search:Ranking"},
    "parlab.planner.workload": {"Job": "parlab.planner.workload:Workload"},
    "parlab.ranks.settings": {
        "usable_cpus": "parlab.ranks.resources:usable_cpus",
        "usable_memory": "parlab.ranks.resources:usable_memory",
    },
    "parlab.parallel._support.shard": {
        "Placement": "parlab.parallel._support.shard:ShardInfo",
        "placement_of": "parlab.parallel._support.shard:shard_info",
        "place": "parlab.parallel._support.shard:set_shard_info",
    },
    "parlab.parallel.wrap": {"recompute": "parlab.parallel.recompute:recompute"},
    "parlab.training.result": {"Trips": "parlab.training.routing:RoutedTokens"},
    "parlab.comm.backend": {"ProcessGroup": "parlab.comm.backend.process_group:ProcessGroup"},
    "parlab.comm.backend.interceptor": {
        "Seam": "parlab.comm.backend.interceptor:Interceptor",
        "Work": "parlab.comm.backend.work:InterceptedWork",
    },
    "parlab.comm.diagnosis.matching": {"Ledger": "parlab.comm.diagnosis.matching:Matcher"},
    "parlab.comm.transports.base": {
        "Request": "parlab.comm.transports.base:Transfer",
        "Seat": "parlab.comm.transports.base:RankContext",
    },
    "parlab.gpu.cuda": {"CudaStopwatch": "parlab.comm.recording.cuda_stopwatch:CudaStopwatch"},
    "parlab.training.torchrun": {"launched_rank": "parlab.ranks.torchrun:launched_rank"},
    "parlab.views.bubbles": {"explorer": "parlab.explorers.schedules:explorer"},
    "parlab.views.gantt": {"Mark": "parlab.views.gantt:Marker"},
    "parlab.views.mesh": {
        "compare_layouts": "parlab.views.layouts:compare_layouts",
        "traffic_by_strategy": "parlab.views.traffic:traffic_by_strategy",
        "traffic_map": "parlab.views.traffic:traffic_map",
    },
    "parlab.views.notebook": {
        "show_source": "parlab.views.source:show_source",
        "source_of": "parlab.views.source:source_of",
    },
    "parlab.views.schedules": {
        "show_bill": "parlab.views.bubbles:show_bill",
        "show_schedule_error": "parlab.views.schedule_error:show_schedule_error",
    },
    "parlab.views.thresholds": {
        "Trial": "parlab.experiments.thresholds:EngineTiming",
        "try_thresholds": "parlab.experiments.thresholds:try_thresholds",
    },
}


class OldPaths(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _Alias())
        if name in NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MODULES[module.__name__])


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_old_name, module.__name__)
        super().exec_module(module)


def _old_name(module: str, name: str) -> Any:
    if name not in NAMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(NAMES[module][name])
