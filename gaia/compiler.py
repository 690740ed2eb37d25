"""The compiler's entry points: `lower` generates code from IR at any tier, and `compile` returns a callable."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp, StringAttr

from gaia.dialects import make_context
from gaia.dialects.errors import GaiaError
from gaia.dialects.parsing import parse_module, print_module, read_file
from gaia.dialects.program import get_host_function
from gaia.dialects.target import TARGET_ATTRIBUTE, get_target
from gaia.dialects.verification import verify_module
from gaia.passes import PASSES
from gaia.passes.pipeline import ExtraPasses, pipeline, run_pass
from gaia.passes.scheduling.driver import has_registered_schedules
from gaia.passes.simplification.fold_doubles import FoldDoublesPass
from gaia.printers import print_source
from gaia.runtime import cache, tuning
from gaia.runtime.arrays import SIGNATURES, get_array_layout, get_residence
from gaia.runtime.checks import check_argument_count, check_arguments, check_values, uses_f64
from gaia.runtime.device import HOST, Device, KernelDevice, Launcher, Program
from gaia.runtime.discovery import choose_device, get_device
from gaia.runtime.plan import Interface, Launch, ValueSpec, get_interface
from gaia.runtime.plan_reader import read_plan
from gaia.runtime.program_cache import build_program, get_or_build_program
from gaia.runtime.strided_arguments import make_strided_launcher
from gaia.runtime.transfers import add_transfers, track_versions

if TYPE_CHECKING:
    from gaia.explain import ProgramReport

type ProgramSource = ModuleOp | str | os.PathLike[str]
"""A module (never modified), IR text, or a file path. A path that is a `str` must end in `.mlir`."""

_MAX_LAUNCHERS = 64

# The passes are imported with the compiler, rather than in the middle of a first call.
for load_pass in PASSES.values():
    load_pass()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Passes allocate many small objects, and each full collection would traverse all the IR and all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_source_text(source: object) -> tuple[str, str]:
    """Return the IR text of `source` (text or a path), and the file name for its locations."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source.endswith(".mlir") and "\n" not in source):
        return read_file(os.fspath(source)), os.fspath(source)
    if not isinstance(source, str):
        raise GaiaError(f"expected IR as text, a path or a module, not {type(source).__name__}")
    return source, "<ir>"


@pause_garbage_collection()
def _load_module(source: ProgramSource) -> ModuleOp:
    if isinstance(source, ModuleOp):
        verify_module(source)
        return source.clone()
    return parse_module(*read_source_text(source))


def _get_module_target(module: ModuleOp) -> str | None:
    attribute = module.attributes.get(TARGET_ATTRIBUTE)
    return attribute.data if isinstance(attribute, StringAttr) else None


@dataclass(frozen=True)
class _CompileOptions:
    deterministic: bool
    passes: ExtraPasses | None
    tune: bool = False

    @pause_garbage_collection()
    def lower_module(self, module: ModuleOp, target: str, tier: str = "gpu", candidate_index: int = 0) -> ModuleOp:
        module = module.clone()
        context = make_context()
        for module_pass in pipeline(target, tier, self.passes, deterministic=self.deterministic, rank=candidate_index):
            run_pass(module_pass, context, module)
        return module


def needs_f64(module: ModuleOp) -> bool:
    """Whether `module` still uses f64 after `fold-doubles`, and so cannot run on a GPU that lacks f64."""
    if not uses_f64(module):
        return False
    options = _CompileOptions(deterministic=False, passes={"tensorop": [FoldDoublesPass("opencl-gpu")]})
    return uses_f64(options.lower_module(module, "opencl-gpu", "tensorop"))


class Lowered:
    """A program's IR at each tier, and its source, for one target. Lowering is lazy and needs no device."""

    def __init__(self, module: ModuleOp, target: str, options: _CompileOptions) -> None:
        self.target = target
        self._language = get_target(target).language
        self._input_module = module
        self._options = options

    def module(self, tier: str = "gpu") -> ModuleOp:
        """Return a new module with the program as it is at the end of `tier`."""
        return self._options.lower_module(self._input_module, self.target, tier)

    def ir(self, tier: str = "gpu", *, locations: bool = False) -> str:
        """Return the program at the end of `tier`, as text that `gaia-opt` and `gaia.compile` read."""
        return print_module(self._outlined_module if tier == "gpu" else self.module(tier), locations=locations)

    @cached_property
    def _outlined_module(self) -> ModuleOp:
        return self.module()

    @cached_property
    def source(self) -> str:
        """CUDA-C or OpenCL C."""
        return print_source(self._outlined_module, self._language)

    @cached_property
    def kernels(self) -> tuple[Launch, ...]:
        """One entry for each launch."""
        return read_plan(self._outlined_module).launches

    @cached_property
    def interface(self) -> Interface:
        return get_interface(self._input_module)

    def report(self, device: str | None = None, inputs: Sequence[Any] | None = None) -> ProgramReport:
        """Analyze each kernel. With a `device`, also time it on `inputs`, or on seeded random inputs."""
        from gaia.explain import BenchmarkCompiler, build_report

        options = self._options
        passes_until = partial(pipeline, self.target, extra=options.passes, deterministic=options.deterministic)
        compiler = BenchmarkCompiler(compile, lambda text, target: lower(text, target).module())
        with pause_garbage_collection():
            return build_report(self._input_module, self.target, passes_until, device, inputs, compiler)


def lower(
    source: ProgramSource,
    target: str | None = None,
    *,
    device: str | None = None,
    deterministic: bool = False,
    passes: ExtraPasses | None = None,
) -> Lowered:
    """Prepare `source` for lowering. `target` defaults to the module's, then `device`'s, then the default device's."""
    module = _load_module(source)
    if (target := target or _get_module_target(module)) is None:
        target = choose_device(device, (), partial(needs_f64, module)).target
    return Lowered(module, target, _CompileOptions(deterministic, passes))


class Executable:
    """A callable program. It is built for each device on the first call there. A pickle holds only its IR."""

    def __init__(self, source: ProgramSource, device: str | None, target: str | None, options: _CompileOptions) -> None:
        self._module = _load_module(source)
        self._device = device
        self._target = target or _get_module_target(self._module)
        self._options = options
        if self._target is not None:
            get_target(self._target)
        self.interface: Interface = get_interface(self._module)
        self._location = get_host_function(self._module).location
        self._lock = threading.Lock()
        self._programs: dict[Device, Program] = {}
        self._launchers: dict[Hashable, Launcher] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, (self._ir_text, self._device, self._target, self._options)

    @cached_property
    def _ir_text(self) -> str:
        return print_module(self._module, locations=True)

    def __call__(self, *arguments: Any) -> Any:
        """Return an array or a tuple of arrays of the arguments' library, or None if the program has no results."""
        try:
            check_argument_count(self.interface, arguments)
            key = tuple(map(self._get_argument_key, self.interface.arguments, arguments))
        except (GaiaError, RuntimeError):
            key = None  # `launcher` repeats the check, and reports the error.
        if (launch := self._launchers.get(key)) is None:
            if len(self._launchers) >= _MAX_LAUNCHERS:
                self._launchers.clear()
            launch = self.launcher(*arguments)
            if key is not None:
                self._launchers[key] = launch
        check_values(self.interface, arguments)
        results = launch(*arguments)
        return results[0] if len(results) == 1 else results or None

    @staticmethod
    def _get_argument_key(spec: ValueSpec, argument: Any) -> Any:
        is_number = not spec.is_tensor and isinstance(argument, int | float)
        return type(argument) if is_number else SIGNATURES[type(argument)](argument)

    def select_device(self, *arguments: Any) -> Device:
        specs = self.interface.arguments
        residences = [
            get_residence(argument) for argument, spec in zip(arguments, specs, strict=True) if spec.is_tensor
        ]
        return choose_device(self._device, residences, partial(needs_f64, self._module))

    def launcher(self, *examples: Any, narrowed: Interface | None = None) -> Launcher:
        """Return an unchecked function for arguments with the signatures of `examples`. It returns a tuple.

        An argument that the program updates must not overlap another. For a program with run-time sizes, `narrowed`
        gives the shapes of the partial arguments and results in these calls.
        """
        interface = narrowed or self.interface
        try:
            check_arguments(interface, examples)
        except GaiaError as error:
            raise GaiaError(error.cause, self._location) from None
        layouts = {
            index: get_array_layout(example)
            for index, example in enumerate(examples)
            if self.interface.arguments[index].is_tensor and get_residence(example) != HOST
        }
        strided = {index: layout for index, layout in layouts.items() if not layout.is_plain}
        dense_launcher = partial(self._make_dense_launcher, interface)
        updated_indices = self.interface.updated_indices
        if strided:
            launch = make_strided_launcher(examples, strided, updated_indices, dense_launcher, _make_module_launcher)
        else:
            launch = dense_launcher(examples)
        return track_versions(launch, updated_indices, examples)

    @pause_garbage_collection()
    def _make_dense_launcher(self, interface: Interface, examples: Sequence[Any]) -> Launcher:
        device = self.select_device(*examples)
        with self._lock:
            if device not in self._programs:
                if self._options.tune:
                    self._programs[device] = self._build_tuned_program(device, interface, examples)
                else:
                    self._programs[device] = self._build_program(device)
        return add_transfers(self._programs[device], interface, device, examples)

    def _build_program(self, device: Device, candidate_index: int = 0) -> Program:
        target = self._target or device.target
        if not isinstance(device, KernelDevice):
            from gaia.runtime.interpreted import InterpretedProgram

            # The interpreter runs no tier below `domain`, so only the user's passes up to that tier apply.
            tiers = [tier for tier in ("tensorop", "opnode", "domain") if tier in (self._options.passes or ())]
            module = self._options.lower_module(self._module, target, tiers[-1]) if tiers else self._module
            return InterpretedProgram(module)
        if not self._is_cacheable:
            return build_program(device, self._lower_for_device(device, candidate_index))
        key = self._make_cache_key(device, f"candidate {candidate_index}")
        return get_or_build_program(device, key, partial(self._lower_for_device, device, candidate_index))

    def _lower_for_device(self, device: KernelDevice, candidate_index: int) -> ModuleOp:
        target = self._target or device.target
        languages = get_target(target).language, get_target(device.target).language
        if languages != ("cuda", "opencl") or _get_module_target(self._module):
            return self._options.lower_module(self._module, target, candidate_index=candidate_index)
        # OpenCL lacks the target's instructions, but every tile op has a generic lowering.
        late_passes = {
            tier: passes for tier, passes in (self._options.passes or {}).items() if tier in ("kernel", "gpu")
        }
        scheduled = self._options.lower_module(self._module, target, "domain", candidate_index)
        return replace(self._options, passes=late_passes).lower_module(scheduled, device.target)

    @property
    def _is_cacheable(self) -> bool:
        """No cache key can describe what a user's own pass or schedule does."""
        return not (self._options.passes or has_registered_schedules())

    def _make_cache_key(self, device: KernelDevice, subject: str) -> str:
        options = f"{self._target or device.target} deterministic={self._options.deterministic}"
        return cache.make_key(self._ir_text, device.identity, options, subject)

    def _build_tuned_program(self, device: Device, interface: Interface, examples: Sequence[Any]) -> Program:
        if not isinstance(device, KernelDevice):
            return self._build_program(device)
        key = self._make_cache_key(device, f"best candidate on {device.description}") if self._is_cacheable else None
        if key is None or (candidate_index := cache.load_entry(key)) is None:
            target = self._target or device.target
            indices_by_ir: dict[str, int] = {}  # Many candidates schedule to the same IR.
            for candidate_index in range(tuning.CANDIDATE_COUNT):
                scheduled = self._options.lower_module(self._module, target, "domain", candidate_index)
                indices_by_ir.setdefault(print_module(scheduled), candidate_index)
            build = partial(self._build_program, device)
            candidate_index = tuning.find_fastest_candidate(
                list(indices_by_ir.values()), build, interface, device, examples
            )
            if key is not None and candidate_index is not None:
                cache.store_entry(key, candidate_index)
        return self._build_program(device, candidate_index or 0)


def _make_module_launcher(module: ModuleOp, examples: Sequence[Any]) -> Launcher:
    return compile(module).launcher(*examples)


def compile(
    source: ProgramSource,
    device: str | None = None,
    *,
    target: str | None = None,
    deterministic: bool = False,
    tune: bool = False,
    passes: ExtraPasses | None = None,
) -> Executable:
    """Return a callable for IR at any tier.

    Without a `device`, each call runs where its arguments are. `target` overrides the device's target, so that a CPU
    can run GPU schedules. `deterministic` fixes the order of float scatter-adds. `tune` times other tilings on the
    first call, and caches the fastest. `passes` appends passes to tiers, as in `{"opnode": [MyPass()]}`.
    """
    if device is not None:
        get_device(device)
    return Executable(source, device, target, _CompileOptions(deterministic, passes, tune))
