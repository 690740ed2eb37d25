"""A plugin's schedule rules take priority over the built-in ones."""

import numpy as np
import pytest

import gaia
from gaia.passes.scheduling import LaunchConfig, ScheduleRule, TargetKind, TileBody, driver, register_schedule


@pytest.fixture(autouse=True)
def isolate_registered_rules(monkeypatch):
    monkeypatch.setattr(driver, "_registered_rules", {kind: [] for kind in TargetKind})


def register_serial_schedule(choose_config):
    """Registers a rule with one workgroup per element, and returns the list of nodes that it schedules."""
    scheduled_nodes = []

    def emit_kernel(kernel, element_count):
        scheduled_nodes.append(kernel.node)
        (axis,) = kernel.node.parallel_axes
        TileBody(kernel, {axis: kernel.builder.emit_workgroup_id(element_count)}).emit_outputs()
        return LaunchConfig(element_count, 1)

    for kind in TargetKind:
        register_schedule(ScheduleRule("serial", choose_config, emit_kernel), kind)
    return scheduled_nodes


@pytest.mark.parametrize(("config", "expected_count"), [(37, 1), (None, 0)])
def test_registered_rule_applies_even_to_cached_program(compiled_device, config, expected_count):
    x = np.arange(37, dtype=np.float32)
    ir = gaia.jit(lambda x: x * x).lower(x).ir("tensorop")
    gaia.compile(ir, compiled_device)(x)
    scheduled_nodes = register_serial_schedule(lambda accesses, target, candidate_index: config)
    np.testing.assert_array_equal(gaia.compile(ir, compiled_device)(x), x * x)
    assert len(scheduled_nodes) == expected_count
