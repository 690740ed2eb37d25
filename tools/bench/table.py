"""The table of rows. Cases are compiled in batches, one to a process, and then timed one after another."""

from __future__ import annotations

import gc
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import rows
import torch
from measure import RowResult, Trial, is_cpu

CaseKey = tuple[str, int | None, int | None]
"""A row's name; and a seed and the number of a draw, or None for the listed sizes."""

_prepared_trials: list[Trial] = []


def _make_case(key: CaseKey, device: str) -> rows.RowCase:
    (name, seed, draw), on_cpu = key, is_cpu(device)
    row = rows.load_all_rows()[name]
    return (
        rows.make_listed_case(row, on_cpu)
        if seed is None or draw is None
        else rows.draw_random_case(row, on_cpu, seed, draw)
    )


def _prepare_trial(key: CaseKey, device: str, peers: Sequence[str], beside: str | None) -> None:
    _prepared_trials.append(Trial(_make_case(key, device), device, peers, beside))


def _run_trial() -> RowResult:
    result = _prepared_trials.pop().run()
    gc.collect()
    torch.cuda.empty_cache()
    return replace(result, case=None)  # A row holds functions, which cannot go between processes.


def _collect_results(
    keys: Sequence[CaseKey], device: str, peers: Sequence[str], jobs: int, beside: str | None
) -> Iterator[RowResult]:
    with ExitStack() as stack:
        workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(jobs)]
        for worker in workers:
            stack.callback(worker.shutdown, wait=False)
        for first in range(0, len(keys), jobs):
            batch = list(zip(workers, keys[first : first + jobs], strict=False))
            for preparing in [worker.submit(_prepare_trial, key, device, peers, beside) for worker, key in batch]:
                preparing.result()
            for worker, key in batch:
                yield replace(worker.submit(_run_trial).result(), case=_make_case(key, device))


def list_case_keys(chosen: Sequence[rows.Row], seed: int | None, draws: int) -> list[CaseKey]:
    return [(row.name, seed, draw) for row in chosen for draw in (None, *range(0 if seed is None else draws))]


def report_rows(
    keys: Sequence[CaseKey], device: str, peers: Sequence[str], jobs: int, beside: str | None = None
) -> int:
    ratios, wrong, missing = defaultdict(list), 0, float("nan")
    names = "".join(f"{peer:>9}" for peer in peers)
    second = f"{'beside':>9}" if beside else f"{'target':>7}"
    print(f"{'row':17}{'case':30}{'gaia us':>9}{second}{names}{'ratio':>7}{'error':>9}{'first s':>8}{'+MB':>6}")
    for result in _collect_results(keys, device, peers, jobs, beside):
        case, row = result.case, result.case.row
        ratio = min(result.peers.values(), default=missing) / result.microseconds
        if result.peers:
            ratios[row.family].append(ratio)
        if result.peers and beside:
            ratios[f"{row.family} on {beside}"].append(ratio * result.microseconds / result.beside)
        wrong += not result.is_correct
        target = f"{row.target:.0f}" if case.sizes is row.sizes and not row.module else ""
        second = f"{result.beside:9.1f}" if beside else f"{target:>7}"
        times = "".join(f"{result.peers.get(peer, missing):9.1f}" for peer in peers)
        memory = "" if result.extra_bytes is None else f"{result.extra_bytes / 1e6:.0f}"
        print(
            f"{row.name:17}{case!s:30}{result.microseconds:9.1f}{second}{times}{ratio:7.2f}{result.error:9.1e}"
            f"{result.first_call_seconds:8.2f}{memory:>6}{'' if result.is_correct else '  WRONG'}",
            flush=True,
        )
    for family, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"{family}: best peer over Gaia, geometric mean {mean:.2f}, least {min(found):.2f}")
    return 1 if wrong else 0
