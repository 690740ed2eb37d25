"""Renders a report as a self-contained HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from itertools import islice
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, tostring

from gaia.dialects.target import get_target
from gaia.explain import text
from gaia.explain.figures import draw_fusion_graph, draw_roofline
from gaia.explain.listings import ListingLine, iter_code_lines, iter_ir_lines
from gaia.explain.markup import make_tag
from gaia.explain.provenance import SourceLine

if TYPE_CHECKING:
    from gaia.explain.report import KernelProfile, ProgramReport

MAX_LISTING_LINES = 20_000
"""Each listing is truncated to this length."""

_MAX_LINE_LENGTH = 400
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def _render_listing(rows: Iterable[ListingLine], line_ids: Mapping[SourceLine, int]) -> Iterator[Element]:
    remaining = iter(rows)
    for content, line in islice(remaining, MAX_LISTING_LINES):
        shown = content if len(content) <= _MAX_LINE_LENGTH else content[:_MAX_LINE_LENGTH] + "…"
        yield make_tag("div", shown or " ", data_line=line and line_ids.get(line))
    if omitted_count := sum(1 for _ in remaining):
        yield make_tag("div", f"… and {omitted_count} more lines", class_="faint")


def _render_source(lines: Iterable[SourceLine], line_ids: Mapping[SourceLine, int]) -> Iterator[Element]:
    for line in lines:
        location = make_tag("span", text.format_location(line), class_="faint")
        yield make_tag("div", location, "  ", text.read_source_line(line).strip(), data_line=line_ids.get(line))


def _render_table(report: ProgramReport) -> Element:
    headings, *rows = text.build_table(report)
    table = make_tag("table", make_tag("tr", *(make_tag("th", heading) for heading in ("", *headings))))
    for number, (name, *cells) in enumerate(rows, 1):
        contents: list[Element | str] = [str(number), make_tag("a", name, href=f"#kernel-{number}"), *cells]
        table.append(make_tag("tr", *(make_tag("td", content) for content in contents)))
    return make_tag("div", table, class_="wide")


def _render_figures(report: ProgramReport) -> Element:
    untimed = "Nothing to plot: no kernel that computes was timed. Name a device, as in: gaia explain FILE -d cuda"
    plot = draw_roofline(report.kernels)
    roofline = make_tag("p", untimed, class_="faint") if plot is None else plot
    graph = make_tag("div", draw_fusion_graph(report.kernels), class_="wide graph")
    graph_section = make_tag("section", make_tag("h2", "Fusion graph"), graph)
    roofline_section = make_tag("section", make_tag("h2", "Roofline"), roofline)
    return make_tag("div", graph_section, roofline_section, class_="figures")


def _render_kernel(number: int, kernel: KernelProfile, line_ids: Mapping[SourceLine, int]) -> Element:
    lines = make_tag("div", *_render_source(kernel.lines, line_ids), class_="code")
    findings = make_tag("ul", *(make_tag("li", finding) for finding in text.list_findings(kernel)))
    return make_tag("section", make_tag("h3", f"{number} {kernel.name}"), lines, findings, id=f"kernel-{number}")


def _render_pane(heading: Element, *listings: Element) -> Element:
    return make_tag("div", heading, *listings, class_="pane")


def render_page(report: ProgramReport) -> str:
    tiers = {tier: list(iter_ir_lines(module)) for tier, module in report.tiers.items()}
    lines = sorted({line for rows in tiers.values() for _, line in rows if line})
    line_ids = {line: number for number, line in enumerate(lines)}
    language = get_target(report.target).language
    code = iter_code_lines(report.tiers["gpu"], language, (filename for filename, _ in lines))
    tabs = make_tag("header", *(make_tag("button", tier, data_tier=tier) for tier in tiers))
    listings = (
        make_tag("div", *_render_listing(rows, line_ids), class_="code", data_tier=tier) for tier, rows in tiers.items()
    )
    title, *details = text.iter_summary_lines(report)
    body = make_tag("body", make_tag("h1", title), *(make_tag("p", detail) for detail in details))
    if report.kernels:
        body.extend([_render_table(report), _render_figures(report), make_tag("h2", "Kernels")])
        body.extend([_render_kernel(number, kernel, line_ids) for number, kernel in enumerate(report.kernels, 1)])
    panes = (
        _render_pane(make_tag("header", "source"), make_tag("div", *_render_source(lines, line_ids), class_="code")),
        _render_pane(tabs, *listings),
        _render_pane(make_tag("header", language), make_tag("div", *_render_listing(code, line_ids), class_="code")),
    )
    hint = make_tag("p", "Click a line to see all that came from the same line of source.", class_="faint")
    script, style = (files("gaia.explain").joinpath(name).read_text() for name in ("page.js", "page.css"))
    body.extend(
        [make_tag("h2", "From source to code"), hint, make_tag("div", *panes, id="panes"), make_tag("script", script)]
    )
    head = make_tag(
        "head",
        make_tag("meta", charset="utf-8"),
        make_tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        make_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        make_tag("title", f"Gaia: {title}"),
        make_tag("style", style),
    )
    return "<!doctype html>\n" + tostring(make_tag("html", head, body, lang="en"), "unicode", method="html") + "\n"
