"""A table that prints as text and shows as HTML in a notebook."""

import html
from collections.abc import Sequence
from typing import Any

_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{float(value):.6g}"


class Report(str):
    """The text of a table; `to_html` and `to_latex` give its other forms, with all text escaped."""

    title_lines: Sequence[str]
    grid: list[list[str]]
    notes: Sequence[str]

    def __new__(
        cls, title_lines: Sequence[str], header: Sequence[str], rows: Sequence[Sequence[Any]], notes: Sequence[str] = ()
    ) -> "Report":
        grid = [list(header), *([_cell(value) for value in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in grid]
        rule = "-" * len(lines[0])
        report = super().__new__(cls, "\n".join([*title_lines, rule, lines[0], rule, *lines[1:], rule, *notes]))
        report.title_lines, report.grid, report.notes = title_lines, grid, notes
        return report

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.title_lines, self.grid[0], self.grid[1:], self.notes

    def __repr__(self) -> str:
        return str.__str__(self)

    def to_html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            first, *rest = map(html.escape, cells)
            return f'<tr><th style="text-align:left">{first}</th>{"".join(f"<{tag}>{c}</{tag}>" for c in rest)}</tr>'

        title, notes = ("<br>".join(map(html.escape, lines)) for lines in (self.title_lines, self.notes))
        body = "".join(row(cells, "td") for cells in self.grid[1:])
        table = f"<table><thead>{row(self.grid[0], 'th')}</thead><tbody>{body}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{title}</p>{table}<p><small>{notes}</small></p></div>'

    _repr_html_ = to_html

    def to_latex(self) -> str:
        head, *body = (" & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in self.grid)
        columns = "l" + "r" * (len(self.grid[0]) - 1)
        return "\n".join(
            [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
        )
