"""The HTML report: one file, which loads nothing from the network."""

import itertools
from collections.abc import Sequence

import jinja2
import plotly.graph_objects as plots

from batchloom_client.load.pacing import NOT_SENT
from batchloom_client.load.report import Report

_PERCENTILES = {
    "p50": ("p50", "#2a78b5"),
    "p90": ("p90", "#3a9d6b"),
    "p99": ("p99", "#e08a1e"),
    "p99.9": ("p999", "#c2402f"),
}
_ERROR_COLOURS = ("#c2402f", "#e08a1e", "#7a5195", "#5c3d2e")


def _figure(x_title: str, y_title: str) -> plots.Figure:
    figure = plots.Figure()
    figure.update_layout(
        template="plotly_white",
        height=380,
        margin={"l": 60, "r": 20, "t": 30, "b": 50},
        legend={"orientation": "h", "y": 1.1},
        showlegend=True,
        xaxis={"title": x_title, "rangemode": "tozero"},
        yaxis={"title": y_title, "rangemode": "tozero"},
    )
    return figure


def _latency_chart(reports: Sequence[Report]) -> plots.Figure:
    figure = _figure("Successful replies a second", "Latency, ms")
    figure.update_yaxes(type="log", dtick="D2", tickformat="~g")
    answered = [report for report in reports if report.latency_ms]
    for name, (field, colour) in _PERCENTILES.items():
        figure.add_scatter(
            name=name,
            x=[report.throughput for report in answered],
            y=[getattr(report.latency_ms, field) for report in answered],
            text=[report.load for report in answered],
            hovertemplate="%{y:.3f} ms at %{text}",
            mode="lines+markers",
            line={"color": colour},
            marker={"size": 9, "symbol": ["circle-open" if r.generator.was_the_limit else "circle" for r in answered]},
        )
    return figure


def _outcome_chart(reports: Sequence[Report]) -> plots.Figure:
    figure = _figure("Load", "Requests a second")
    loads = [report.load for report in reports]
    figure.add_bar(name="OK", x=loads, y=[report.throughput for report in reports], marker_color="#2a78b5")
    statuses = sorted({status for report in reports for status in report.errors})
    for status, colour in zip(statuses, itertools.cycle(_ERROR_COLOURS)):
        rates = [report.errors.get(status, 0) / report.seconds for report in reports]
        figure.add_bar(name=status, x=loads, y=rates, marker_color="#b8bfc7" if status == NOT_SENT else colour)
    return figure.update_layout(barmode="stack")


def html_report(reports: Sequence[Report]) -> str:
    """The runs of one sweep, as a page."""
    reports = sorted(reports, key=lambda report: report.rate or report.concurrency or 0)
    options = {"full_html": False, "config": {"displayModeBar": False}}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return environment.get_template("report.html").render(
        reports=reports,
        latency_chart=_latency_chart(reports).to_html(include_plotlyjs=True, **options),
        outcome_chart=_outcome_chart(reports).to_html(include_plotlyjs=False, **options),
    )
