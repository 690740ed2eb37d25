"""Counts traces and program builds, including the builds that hit a cache."""

from contextlib import contextmanager
from unittest import mock

from gaia.compiler import Executable
from gaia.frontend import jit


@contextmanager
def count_compilations():
    with mock.patch.object(Executable, "_build_program", autospec=True, side_effect=Executable._build_program) as build:
        yield build.call_args_list


@contextmanager
def count_traces():
    with mock.patch.object(jit, "trace_call", side_effect=jit.trace_call) as trace_call:
        yield trace_call.call_args_list
