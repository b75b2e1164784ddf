"""Tables as LaTeX."""

from chirpmark.report.tables import Table

_COMMANDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "|": "bar"}
_COMMANDS |= {"<": "less", ">": "greater"}
_ESCAPES = str.maketrans(
    {character: rf"\text{name}{{}}" for character, name in _COMMANDS.items()}
    | {character: "\\" + character for character in "&%$#_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
)


def render_latex_table(table: Table, dataset_title: str) -> str:
    """Return a `table` environment, which requires the booktabs and graphicx packages."""
    columns = table.columns

    def format_row(row: dict[str, str], is_bold: bool = False) -> str:
        template = r"\textbf{{{}}}" if is_bold else "{}"
        cells = (row.get(title, "").translate(_ESCAPES) for title in columns)
        return " & ".join(map(template.format, cells)) + r" \\"

    caption = f"{table.title}, on {dataset_title}. {table.caption}".translate(_ESCAPES)
    lines = [r"\begin{table}", rf"\caption{{{caption}}}"]
    lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}", r"\toprule"]
    lines += [format_row({title: title for title in columns}), r"\midrule"]
    lines += [format_row(row, index in table.best_rows) for index, row in enumerate(table.rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])
