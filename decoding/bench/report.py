"""The benchmark's results: their JSON form, their tables and their chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

LIMIT = "memory limit"
_COLOURS = {"decoding": "#0072b2", "torch": "#e69f00", "flashinfer": "#009e73", "vllm": "#cc79a7"}


class Figure(BaseModel):
    """One measurement. `goal` is the most that it should be: as a ratio, if it has a reference."""

    value: float
    unit: str = "us"
    reference: float | None = None
    against: str | None = None
    goal: float | None = None

    @property
    def score(self) -> float:
        return self.value / self.reference if self.reference else self.value


class Record(BaseModel):
    """The outcome of one case: a figure or an error."""

    name: str
    batch: int
    series: str | None = None
    figure: Figure | None = None
    error: str | None = None

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.name, self.series, f"B={self.batch}")))


class Report(BaseModel):
    """A whole run."""

    command: str
    device: str
    method: str
    vocab: int
    dtype: str
    logits: str
    history: str
    versions: dict[str, str]
    records: list[Record] = []

    @property
    def setting(self) -> str:
        return f"{self.device}; {self.dtype}, {self.vocab:,} columns, {self.logits}; {self.method}"


def read_report(path: Path) -> Report:
    try:
        return Report.model_validate_json(path.read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise ValueError(f"{path} is not a report of this benchmark: {cause}") from None


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _markdown(rows: Sequence[Sequence[str]], align: str) -> str:
    """A table with its header first; `align` has a < or a > for each column."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (w - 1) + (":" if a == ">" else "-") for w, a in zip(widths, align, strict=True)]
    lines = (zip(row, align, widths, strict=True) for row in (rows[0], rule, *rows[1:]))
    return "\n".join("| " + " | ".join(f"{c:{a}{w}}" for c, a, w in line) + " |" for line in lines)


def _grid(records: Iterable[Record]) -> dict[str, dict[str, dict[int, Figure | None]]]:
    """The figures of the records that have a series, by name, series and batch size."""
    grid: dict[str, dict[str, dict[int, Figure | None]]] = {}
    for record in records:
        if record.series:
            cells = grid.setdefault(record.name, {}).setdefault(record.series, {})
            cells[record.batch] = record.figure
    return grid


def _times_table(records: Sequence[Record]) -> str:
    batches = sorted({record.batch for record in records})
    rows = [["microseconds per step", "", *(f"B={batch}" for batch in batches)]]
    for name, lines in _grid(records).items():
        for index, (series, figures) in enumerate(lines.items()):
            cells = {b: _number(f.value) if f else "failed" for b, f in figures.items()}
            rows.append(["" if index else name, series, *(cells.get(b, "") for b in batches)])
    return _markdown(rows, "<<" + ">" * len(batches))


def _goal_cells(figure: Figure | None) -> list[str]:
    if figure is None:
        return ["failed", "", "", "", ""]
    cells = [f"{_number(figure.value)} {figure.unit}", "", "", "", ""]
    if figure.reference:
        cells[1] = f"{figure.against}: {_number(figure.reference)} {figure.unit}"
        cells[2] = f"{figure.score:.3g}"
    if figure.goal is not None:
        cells[3] = f"{figure.goal:g}" if figure.reference else f"{figure.goal:g} {figure.unit}"
        cells[4] = "met" if figure.score <= figure.goal else "MISSED"
    return cells


def _goals_table(records: Sequence[Record]) -> str:
    rows = [["case", "B", "measured", "against", "ratio", "at most", ""]]
    rows += [[record.name, str(record.batch), *_goal_cells(record.figure)] for record in records]
    return _markdown(rows, "<>><>><")


def tables(report: Report) -> str:
    """The report as text, with Markdown tables."""
    parts = [report.setting]
    if times := [record for record in report.records if record.series]:
        parts.append(_times_table(times))
    if goals := [record for record in report.records if not record.series]:
        parts.append(_goals_table(goals))
    if errors := [f"{r.label} failed: {r.error}" for r in report.records if r.error]:
        parts.append("\n".join(errors))
    return "\n\n".join(parts)


def draw_chart(report: Report, path: Path) -> bool:
    """Draw one panel per workload, of time against batch size. False if there is none to draw."""
    grid = _grid(record for record in report.records if record.figure)
    limit = grid.pop("one read", {})
    if not grid:
        return False
    from matplotlib.figure import Figure as Canvas

    columns = min(3, len(grid))
    rows = -(-len(grid) // columns)
    canvas = Canvas(figsize=(10, 2.5 * rows + 1.2), layout="constrained")
    panels = canvas.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()
    colours, legend = dict(_COLOURS), {}
    batches = sorted({record.batch for record in report.records if record.series})
    for panel, (name, lines) in zip(panels, grid.items(), strict=False):
        for series, figures in (lines | limit).items():
            x, y = zip(*sorted((b, f.value) for b, f in figures.items() if f), strict=True)
            if series == LIMIT:
                label, style = (
                    "one read of the logits",
                    {"color": "0.45", "ls": "--", "marker": "_"},
                )
            else:
                colour = colours.setdefault(series, f"C{len(colours)}")
                label, style = series, {"color": colour, "marker": "o"}
            (legend[label],) = panel.loglog(x, y, markersize=4, **style)
        panel.set_title(name)
        panel.set_xticks(batches, [str(batch) for batch in batches])
        panel.yaxis.set_major_formatter("{x:,.10g}")
        panel.minorticks_off()
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelbottom=True)
        panel.set_xlabel("batch size")
    for panel in panels[len(grid) :]:
        panel.set_visible(False)
    canvas.suptitle(report.setting, fontsize=10, wrap=True)
    canvas.supylabel("microseconds per step (lower is better)", fontsize=10)
    canvas.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False
    )
    canvas.savefig(path, dpi=120)
    return True
