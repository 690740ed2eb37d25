"""The pipeline: every pass in the order in which it runs, and the code that runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.errors import GaiaError
from gaia.dialects.target import get_target
from gaia.passes.error_locations import get_error_location

if TYPE_CHECKING:
    from gaia.passes.analysis.schedule_queries import ScheduleQueries

_PIPELINE = {
    "tensorop": {
        "gaia-canonicalize": "simplification.canonicalize:CanonicalizePass",
        "gaia-cse": "simplification.cse:CSEPass",
        "gaia-dce": "simplification.dce:DCEPass",
    },
    "opnode": {
        "fold-doubles": "simplification.fold_doubles:FoldDoublesPass",
        "insert-rounding": "decomposition.insert_rounding:InsertRoundingPass",
        "tensorop-to-opnode": "decomposition.tensorop_to_opnode:TensorOpToOpNodePass",
        "fuse-elementwise": "fusion.fuse_elementwise:FuseElementwisePass",
        "expand-classes": "decomposition.expand_classes:ExpandClassesPass",
        "fuse-stencils": "fusion.fuse_stencils:FuseStencilsPass",
        "choose-layouts": "layout.choose_layouts:ChooseLayoutsPass",
        "fuse-barriers": "fusion.fuse_barriers:FuseBarriersPass",
        "fuse-attention": "fusion.fuse_attention:FuseAttentionPass",
        "fuse-pooling": "fusion.fuse_pooling:FusePoolingPass",
        "sink-loops": "loops.sink_loops:SinkLoopsPass",
        "online-softmax": "fusion.online_softmax:OnlineSoftmaxPass",
        "guard-float-range": "fusion.guard_float_range:GuardFloatRangePass",
        "pack-operands": "layout.pack_operands:PackOperandsPass",
        "split-reductions": "layout.split_reductions:SplitReductionsPass",
        "skip-padding": "dynamic_shapes.skip_padding:SkipPaddingPass",
    },
    "domain": {
        "schedule-decoding": "scheduling.schedule:ScheduleDecodingPass",
        "schedule-scatters": "scheduling.schedule:ScheduleScattersPass",
        "schedule-sorts": "scheduling.schedule:ScheduleSortsPass",
        "schedule-chains": "scheduling.schedule:ScheduleChainsPass",
        "schedule-layers": "scheduling.schedule:ScheduleLayersPass",
        "share-kernels": "scheduling.share_kernels:ShareKernelsPass",
        "schedule": "scheduling.schedule:SchedulePass",
    },
    "kernel": {
        "plan-memory": "bufferization.plan_memory:PlanMemoryPass",
        "expand-neural": "lowering.expand_neural:ExpandNeuralPass",
        "domain-to-kernel": "lowering.domain_to_kernel:DomainToKernelPass",
        "overlap-launches": "lowering.overlap_launches:OverlapLaunchesPass",
    },
    "gpu": {
        "outline": "lowering.outline:OutlinePass",
    },
}
"""For each tier, the name and class path of each pass that leads there. A class is imported when it is first used."""

TIERS = {tier: tuple(class_paths) for tier, class_paths in _PIPELINE.items()}
"""Each tier, and the passes that bring a program there from the tier before."""

PASS_CLASS_PATHS = {name: path for class_paths in _PIPELINE.values() for name, path in class_paths.items()} | {
    "gaia-pipeline": "pipeline:PipelinePass"
}

PASSES: dict[str, Callable[[], type[ModulePass]]] = {
    name: partial(resolve_name, f"gaia.passes.{path}") for name, path in PASS_CLASS_PATHS.items()
}
"""For each pass name, in pipeline order, a function that imports and returns its class."""

PROGRESS_ATTRIBUTE = "gaia.after"
"""On a module: the last run-once pass that was applied to it, and for which target."""

_PASS_ORDER = list(PASSES)
_RUN_ONCE_PASSES = _PASS_ORDER[_PASS_ORDER.index("fuse-stencils") : _PASS_ORDER.index("schedule") + 1]

ExtraPasses = Mapping[str, Sequence[ModulePass]]
"""A user's own passes, by the tier at whose end they run."""


@dataclass(frozen=True)
class _RunOnceWrapper(ModulePass):
    """Wraps a pass that decides kernel boundaries. These are not idempotent: a second run would fuse their results.

    The module records its progress through them, and a later pipeline for the same target resumes from there.
    """

    wrapped_pass: ModulePass
    target: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.wrapped_pass.name

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        remaining_passes = _RUN_ONCE_PASSES[_RUN_ONCE_PASSES.index(self.name) :]
        markers = [StringAttr(f"{name} for {self.target}") for name in remaining_passes]
        if op.attributes.get(PROGRESS_ATTRIBUTE) not in markers:
            self.wrapped_pass.apply(ctx, op)
            op.attributes[PROGRESS_ATTRIBUTE] = markers[0]
        if self.name == _RUN_ONCE_PASSES[-1]:
            del op.attributes[PROGRESS_ATTRIBUTE]


def _check_tier(tier: str) -> None:
    if tier not in TIERS:
        raise GaiaError(f"unknown tier '{tier}': choose from {', '.join(TIERS)}")


def pipeline(
    target: str, until: str = "gpu", extra: ExtraPasses | None = None, *, deterministic: bool = False, rank: int = 0
) -> list[ModulePass]:
    """Returns the passes that lower a program to the tier `until`.

    `deterministic` fixes the order of float scatter-adds. `rank` is the candidate index of the `schedule` pass.
    """
    get_target(target)  # Rejects an unknown name.
    extra = extra or {}
    for tier in (until, *extra):
        _check_tier(tier)
    passes: list[ModulePass] = []
    for tier, names in TIERS.items():
        passes += [_create_pass(name, target, deterministic=deterministic, decoding=True, rank=rank) for name in names]
        passes += extra.get(tier, ())
        if tier == until:
            break
    return passes


def create_schedule_queries(target: str) -> "ScheduleQueries":
    """Returns the scheduling stage's answers for `target`. Like a pass, their class is loaded on first use."""
    queries: ScheduleQueries = resolve_name("gaia.passes.scheduling.queries:TargetScheduleQueries")(get_target(target))
    return queries


def _create_pass(name: str, target: str, **options: object) -> ModulePass:
    """Returns the pass `name`, constructed with those of `target`, `options` and the schedule queries that it takes."""
    pass_class = PASSES[name]()
    parameters = signature(pass_class).parameters
    options["target"] = target
    if "queries" in parameters:
        options["queries"] = create_schedule_queries(target)
    step = pass_class(**{option: value for option, value in options.items() if option in parameters})
    return _RunOnceWrapper(step, target) if name in _RUN_ONCE_PASSES else step


def run_pass(step: ModulePass, context: Context, module: ModuleOp) -> None:
    """Applies `step`. Any exception is raised as a `GaiaError`, at the location of the op that was being rewritten."""
    try:
        step.apply(context, module)
    except GaiaError:
        raise
    except Exception as error:
        cause = error if isinstance(error, VerifyException) else f"{error!r}. This is a fault in the pass"
        if isinstance(error, MemoryError):
            cause = "the program is too large for the host's memory"
        raise GaiaError(f"{step.name} failed: {cause}", get_error_location(error) or module.location) from error


@dataclass(frozen=True)
class PipelinePass(ModulePass):
    """Lowers a program at any tier as far as the tier `until`."""

    name = "gaia-pipeline"

    target: str
    until: str = "gpu"
    deterministic: bool = False

    @property
    def passes(self) -> list[ModulePass]:
        return pipeline(self.target, self.until, deterministic=self.deterministic)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for step in self.passes:
            run_pass(step, ctx, op)
