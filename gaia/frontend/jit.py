"""`gaia.jit`: traces a function once for each argument signature, and dispatches later calls to the cached program."""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, overload

from xdsl.dialects.builtin import ModuleOp

from gaia import compiler, dynamic_shapes
from gaia.dialects.errors import GaiaError
from gaia.frontend.capture import is_traceable_array
from gaia.frontend.errors import GaiaIndexError, GaiaValueError, TraceAbort, get_user_location, locate_errors
from gaia.frontend.fallback import Fallback, as_gaia_error
from gaia.frontend.keys import ARGUMENT_KEYS, NotFlat, get_family_key
from gaia.frontend.numpy.python_ints import NUMBER_ERROR_CAUSE, is_python_number_error
from gaia.frontend.program import TracedProgram, locate_definition, trace_call
from gaia.frontend.registry import Traced
from gaia.frontend.rollback import make_atomic_launcher, needs_rollback
from gaia.frontend.script import Miss
from gaia.frontend.trace import active_trace, make_escape_error
from gaia.frontend.trees import Structure, flatten, unflatten
from gaia.runtime.arrays import is_on_device
from gaia.runtime.eviction import insert_with_eviction
from gaia.runtime.transfers import to_device

_MAX_KEYS = 512
_MAX_VARIANTS = 64
"""Programs for one key, which differ in the values that they were specialised to."""


class Jitted:
    """A function that runs as a compiled program."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        device: str | None = None,
        *,
        strict: bool = False,
        dynamic: Any = None,
        buckets: Sequence[int] = (),
        **options: Any,
    ) -> None:
        if not callable(function):
            raise GaiaError(f"jit takes a function, not {type(function).__name__}", get_user_location())
        if unknown := options.keys() - (compiler.compile.__kwdefaults__ or {}).keys():
            raise GaiaError(f"jit has no option '{min(unknown)}'", get_user_location())
        functools.update_wrapper(self, function, updated=())
        self.device = device
        self.options = options
        self.strict = strict
        self.dynamic = dynamic
        self.buckets = buckets
        with locate_errors(get_user_location()):
            self._policy = dynamic_shapes.Policy.of(dynamic, buckets)
        self._families: dict[Hashable, dynamic_shapes.DynamicProgramCache] = {}
        self._variants: dict[Hashable, tuple[Callable[..., Any], ...]] = {}
        self._fallback = Fallback(function, strict, functools.partial(Jitted, device=device, **options))
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            try:
                variants = self._variants[tuple([ARGUMENT_KEYS[type(argument)](argument) for argument in args])]
            except (KeyError, NotFlat):
                pass
            else:
                for variant in variants:
                    if type(result := variant(*args)) is not Miss:
                        return result
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if active_trace() is not None:  # Traced code has made this object, from the proxy of a function.
            return self.__wrapped__(*args, **kwargs)
        key = None
        try:
            leaves, structure = _flatten_arguments(args, kwargs)
            key = tuple([ARGUMENT_KEYS[type(leaf)](leaf) for leaf in leaves])
            if kwargs or len(args) != len(leaves) or any(a is not b for a, b in zip(args, leaves, strict=True)):
                key = structure, key
        except TraceAbort as abort:
            failure: BaseException | None = abort
        else:
            result, failure = self._replay(key, leaves, structure)
            if type(result) is not Miss:
                return result
        return self._fallback.call(key, failure, args, kwargs)

    def _replay(self, key: Hashable, leaves: Sequence[Any], structure: Structure) -> tuple[Any, BaseException | None]:
        """The result of a cached program whose guards pass, or a `Miss` and the failure of this call's trace."""
        tried: set[Callable[..., Any]] = set()
        is_compiled = False
        while True:
            for variant in self._variants.get(key, ()):
                if variant not in tried:
                    if (result := variant(*leaves)) is Miss.RETRACE:
                        return result, TraceAbort(NUMBER_ERROR_CAUSE, self._definition)
                    if type(result) is not Miss:
                        return result, None
                    tried.add(variant)
            if is_compiled:
                return Miss.RETRACE, TraceAbort("what the function reads changes during the call", self._definition)
            if not self._fallback.is_trace_due(key):
                return Miss.RETRACE, None
            with self._lock:
                # Another thread may have compiled while this one waited.
                if tried.issuperset(self._variants.get(key, ())):
                    try:
                        program = trace_call(self.__wrapped__, leaves, structure)
                    except (Exception, TraceAbort) as failure:
                        return Miss.RETRACE, failure
                    family = self._find_family(leaves, structure)
                    if tried:  # The function now does something else, which its traces at other sizes do not show.
                        family.forget_traces()
                    variant = program.script.build(self._compile(program, leaves, structure, family))
                    older = self._variants.pop(key, ())
                    insert_with_eviction(self._variants, key, (variant, *older)[:_MAX_VARIANTS], _MAX_KEYS)
                    self._fallback.reset_backoff()
                    is_compiled = True

    @property
    def _definition(self) -> Any:
        return locate_definition(self.__wrapped__)

    def _find_family(self, leaves: Sequence[Any], structure: Structure) -> dynamic_shapes.DynamicProgramCache:
        with locate_errors(self._definition):
            key = structure, *map(get_family_key, leaves)
        return insert_with_eviction(
            self._families, key, dynamic_shapes.DynamicProgramCache(self._policy, self.device, self.options)
        )

    def _describe_call(
        self, program: TracedProgram, leaves: Sequence[Any], structure: Structure
    ) -> dynamic_shapes.Call:
        arrays = [leaf if is_traceable_array(leaf) else None for leaf in leaves]

        def trace_at(sizes: dynamic_shapes.Sizes) -> ModuleOp:
            max_value_count = 2 * (len(program.feeds) + sum(1 for _ in program.module.walk())) + 64
            try:
                return trace_call(
                    self.__wrapped__, dynamic_shapes.resize_placeholders(leaves, sizes), structure, max_value_count
                ).module
            except TraceAbort as abort:
                raise as_gaia_error(abort) from None

        marked = []
        if isinstance(self.dynamic, Mapping):
            args, kwargs = unflatten(structure, range(len(leaves)))
            named = inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments
            argument_indices = {name: flatten(value)[0] for name, value in (*enumerate(args), *named.items())}
            marked = dynamic_shapes.get_marked_axes(self.dynamic, argument_indices, arrays)
        examples = [feed.example for feed in program.feeds]
        computed_bytes = sum(feed.example.nbytes for feed in program.constants)
        return dynamic_shapes.Call(
            program.module, dynamic_shapes.sizes_of(arrays), trace_at, marked, examples, computed_bytes
        )

    def _compile(
        self,
        program: TracedProgram,
        leaves: Sequence[Any],
        structure: Structure,
        family: dynamic_shapes.DynamicProgramCache,
    ) -> list[str]:
        """The last lines of the script, which launch the program and return its result."""
        with locate_errors(self._definition):
            call = self._describe_call(program, leaves, structure)
        executable = family.compile(call)
        _keep_constants_resident(program, executable)
        examples = [feed.example for feed in program.feeds]
        expressions = [feed.expression for feed in program.feeds]
        launcher = executable.launcher(*examples)
        script = program.script
        if needs_rollback(program.module):
            device = executable.select_device(*examples).name
            atomic_launcher = make_atomic_launcher(launcher, replace(call, arguments=examples), family, device, Jitted)
            retrace = functools.partial(self._fallback.retrace_failed_call, structure)
            return [
                f"results = {script.call(atomic_launcher, *expressions)}",
                f"if results is None: return {script.call(retrace, *script.parameters)}",
                f"return {program.result}",
            ]
        launch = f"results = {script.call(launcher, *expressions)}"
        if not program.retraces_on_overflow:
            return [launch, f"return {program.result}"]
        handler = [f"    if {script.call(is_python_number_error, 'error')}: return RETRACE", "    raise"]
        return [f"try: {launch}", "except Exception as error:", *handler, f"return {program.result}"]

    def bind(self, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """Compile the call with exactly these arguments. If it can be replayed, the result runs without guards."""
        try:
            leaves, structure = _flatten_arguments(args, kwargs)
            program = trace_call(self.__wrapped__, leaves, structure)
        except (GaiaIndexError, GaiaValueError):
            raise
        except (Exception, TraceAbort) as failure:
            self._fallback.report(failure)
            return functools.partial(self, *args, **kwargs)
        if not program.retraces_on_overflow:
            static = dynamic_shapes.DynamicProgramCache(dynamic_shapes.Policy(None), self.device, self.options)
            body = [f"    {line}" for line in self._compile(program, leaves, structure, static)]
            if type(bound := program.script.build(["def bound():", *body, "return bound"])(*leaves)) is not Miss:
                return bound  # type: ignore[no-any-return]
        return functools.partial(self, *args, **kwargs)

    def lower(self, /, *args: Any, target: str | None = None, passes: Any = None, **kwargs: Any) -> compiler.Lowered:
        """The program for these arguments at each tier. It needs no device, and reads no argument's contents."""
        try:
            leaves, structure = _flatten_arguments(args, kwargs)
            program = trace_call(self.__wrapped__, leaves, structure)
        except TraceAbort as abort:
            function, inputs = self._fallback.record_program(abort, args, kwargs)
            return Jitted(function, strict=True, **self.options).lower(*inputs, target=target, passes=passes)
        with locate_errors(self._definition):
            padded = dynamic_shapes.DynamicProgramCache(self._policy, None, {}).padded(
                self._describe_call(program, leaves, structure)
            )
        module = (padded or program).module
        overrides: dict[str, Any] = {
            name: value for name, value in (("target", target), ("passes", passes)) if value is not None
        }
        return compiler.lower(
            module, **{key: value for key, value in self.options.items() if key != "tune"} | overrides
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickle a decorated function by name, since that name no longer refers to the undecorated function."""
        name = getattr(self, "__qualname__", "")
        resolved: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            resolved = getattr(resolved, part, None)
        by_value = (
            functools.partial(Jitted, strict=self.strict, dynamic=self.dynamic, buckets=self.buckets, **self.options),
            (self.__wrapped__, self.device),
        )
        if resolved is not self:
            return by_value
        # A cluster's workers cannot import a script or a notebook. Its engine has cloudpickle, which can send code.
        cloudpickle = sys.modules.get("cloudpickle")
        code = getattr(self.__wrapped__, "__code__", None)
        if self.__module__ == "__main__" and cloudpickle and code and name not in code.co_names:
            return _unpickle_jitted, (cloudpickle.dumps(by_value),)
        return name

    def __repr__(self) -> str:
        return f"gaia.jit({self.__wrapped__!r})"


def _flatten_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
    try:
        leaves, structure = flatten((args, kwargs))
    except RecursionError:
        raise TraceAbort("an argument contains itself", get_user_location()) from None
    if any(issubclass(type(leaf), Traced) for leaf in leaves):
        raise make_escape_error()
    return leaves, structure


def _unpickle_jitted(pickled: bytes) -> Any:
    make, arguments = pickle.loads(pickled)
    return make(*arguments)


def _keep_constants_resident(
    program: TracedProgram, executable: compiler.Executable | dynamic_shapes.NarrowedProgram
) -> None:
    """If the arguments are on a device, upload the arrays that were computed at trace time, once."""
    examples = [feed.example for feed in program.feeds]
    if program.constants and any(map(is_on_device, examples)):
        device = executable.select_device(*examples)
        for feed in program.constants:
            feed.example = to_device(feed.example, device.name)
            program.script.rebind(feed.expression, feed.example)


@overload
def jit(function: Callable[..., Any], /, device: str | None = None, **options: Any) -> Jitted: ...
@overload
def jit(*, device: str | None = None, **options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, device: str | None = None, **options: Any) -> Any:
    """Compile a function of NumPy code. It works as `@jit`, `@jit(device="cuda")` and `jit(function)`.

    Without a `device`, each call runs where its arguments are. The `options` are those of `gaia.compile`, and
    `strict`, `dynamic` and `buckets`. `strict=True` makes `FallbackWarning` a `GaiaError`. `dynamic={"x": 1}` makes
    axis 1 of `x` a run-time size. By default, one that keeps changing becomes one.
    """
    return (
        functools.partial(Jitted, device=device, **options) if function is None else Jitted(function, device, **options)
    )
