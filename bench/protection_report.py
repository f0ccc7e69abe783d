"""The tables, verdicts and plot of bench.protection."""

from statistics import fmean, quantiles

from bench.measuring import markdown_table
from bench.protection_contenders import (
    AUTOMATIC,
    CALLS,
    COLD,
    DIRECT,
    DIRECT_CALLS,
    IDEAL,
    IDLE,
    MANUAL,
    MEASURING,
    ROLE_POOLS,
    SHARED_POOL,
    UNNICED,
)
from bench.protection_load import CLASSES

_PERCENTILES = (50, 95, 99)
_COLOURS = dict.fromkeys((IDLE, IDEAL), "#b8bec6")
_COLOURS |= dict.fromkeys((AUTOMATIC, COLD, UNNICED, MEASURING, CALLS), "#1a7f5a")
_OTHERS = "#66717f"


class Result:
    """A contender's runs, taken together."""

    def __init__(self, runs):
        self.runs = runs

    def times(self, name=None):
        lists = [run["times"] for run in self.runs]
        return [t for each in lists for key in each if name in (None, key) for t in each[key]]

    def percentile(self, name, percent):
        times = self.times(name)
        return quantiles(times * (2 if len(times) == 1 else 1), n=100, method="inclusive")[
            percent - 1
        ]

    def mean(self):
        return fmean(self.times())

    def throughput(self, name=None):
        return len(self.times(name)) / sum(run["seconds"] for run in self.runs)

    def spread(self, figure):
        each = [figure(Result([run])) for run in self.runs]
        return f"{_ms(min(each))}-{_ms(max(each))}"


def _p95(result):
    return result.percentile("dashboard", 95)


def _ms(seconds):
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.1f}"


def _label(contender, scenario):
    """Under the flood there is only one heavy class."""
    by_class = scenario == "flood" and len(contender.sizes) > 1
    return str(contender._replace(sizes=contender.sizes[:2]) if by_class else contender)


def describe_run(run):
    result = Result([run])
    means = f"mean {_ms(result.mean())} ms"
    return f"dashboard p95 {_ms(_p95(result))} ms, {means}, {run['seconds']:.1f} s"


def report(scenario, results):
    flood = scenario == "flood"
    classes = ("dashboard", "heavy") if flood else CLASSES
    headings = ["", *(f"{name} p50 / p95 / p99 (per s)" for name in classes)]
    headings += ["dashboard p95 by round"] if flood else ["mean", "mean by round"]
    rows = []
    for contender, result in results.items():
        row = [_label(contender, scenario), *(_cell(result, name) for name in classes)]
        ends = [result.spread(_p95)] if flood else [_ms(result.mean()), result.spread(Result.mean)]
        rows.append(row + ends)
    by_kind = {contender.kind: result for contender, result in results.items()}
    goals = [
        [
            text,
            f"{value:.2f}",
            f"{'>=' if at_least else '<='} {goal:g}",
            "met"
            if (round(value, 2) >= goal if at_least else round(value, 2) <= goal)
            else "missed",
        ]
        for text, value, at_least, goal in (_flood_goals if flood else _mix_goals)(by_kind)
    ]
    verdicts = markdown_table(["", "measured", "goal", ""], goals)
    return f"{markdown_table(headings, rows)}\n\n{verdicts}"


def _cell(result, name):
    if not result.times(name):
        return ""
    figures = " / ".join(_ms(result.percentile(name, percent)) for percent in _PERCENTILES)
    return f"{figures} ({result.throughput(name):.2f})"


def _flood_goals(results):
    def heavy(kind, other):
        return results[kind].throughput("heavy") / results[other].throughput("heavy")

    def p95(kind, other):
        return _p95(results[kind]) / _p95(results[other])

    def p99(kind, other):
        return results[kind].percentile("dashboard", 99) / results[other].percentile(
            "dashboard", 99
        )

    def added(kind, other):
        return (p95(kind, IDLE) - 1) / (p95(other, IDLE) - 1)

    for text, ratio, kinds, at_least, goal in [
        ("p95, direct over automatic", p95, (DIRECT, AUTOMATIC), True, 5),
        ("p95, one pool over automatic", p95, (SHARED_POOL, AUTOMATIC), True, 4),
        ("p95, automatic over idle", p95, (AUTOMATIC, IDLE), False, 1.25),
        ("p95 beside calls, direct over automatic", p95, (DIRECT_CALLS, CALLS), True, 3),
        ("p95, measured cores over known", p95, (MEASURING, UNNICED), False, 1.3),
        ("p99, cold over warm", p99, (COLD, AUTOMATIC), False, 2),
        ("added p95, automatic over pools per role", added, (AUTOMATIC, ROLE_POOLS), False, 0.5),
        ("heavy throughput, automatic over direct", heavy, (AUTOMATIC, DIRECT), True, 0.97),
        ("throughput of calls, automatic over direct", heavy, (CALLS, DIRECT_CALLS), True, 0.97),
        ("heavy throughput, over pools per role", heavy, (AUTOMATIC, ROLE_POOLS), True, 0.95),
    ]:
        if results.keys() >= set(kinds):
            yield text, ratio(*kinds), at_least, goal


def _mix_goals(results):
    manual, ours = results[MANUAL], results[AUTOMATIC]
    yield "mean, automatic over manual", ours.mean() / manual.mean(), False, 0.6
    yield "throughput, automatic over manual", ours.throughput() / manual.throughput(), True, 1


def plot(results, path):
    """A row of panels for each workload: dashboards and heavy work in the flood, and the mix."""
    from matplotlib.figure import Figure

    panels = {
        "flood": [
            ("Flood: dashboard p95, ms", lambda r: _p95(r) * 1000, "{:,.0f}"),
            ("Flood: heavy queries a second", lambda r: r.throughput("heavy"), "{:.2f}"),
        ],
        "mix": [("Mix: mean response time, ms", lambda r: r.mean() * 1000, "{:,.0f}")],
    }
    workloads = list(dict.fromkeys(workload for workload, _ in results))
    columns = [(s, *panel) for s in dict.fromkeys(s for _, s in results) for panel in panels[s]]
    kinds = list(dict.fromkeys(each.kind for compared in results.values() for each in compared))
    figure = Figure((2.4 + 3 * len(columns), 2.9 * len(workloads)), layout="constrained")
    grid = figure.subplots(len(workloads), len(columns), sharey=True, squeeze=False)
    for workload, row in zip(workloads, grid, strict=True):
        row[0].set_ylabel(f"workload: {workload}")
        for axes, (scenario, title, read, pattern) in zip(row, columns, strict=True):
            values = {each.kind: read(r) for each, r in results[workload, scenario].items()}
            values = {kind: value for kind, value in values.items() if value}
            colours = [_COLOURS.get(kind, _OTHERS) for kind in values]
            bars = axes.barh(
                [-kinds.index(kind) for kind in values], values.values(), color=colours
            )
            axes.bar_label(bars, fmt=pattern, padding=3)
            axes.set_yticks(range(0, -len(kinds), -1), kinds)
            axes.set_title(title, loc="left", fontsize=11)
            axes.set(xticks=[], xmargin=0.2)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
