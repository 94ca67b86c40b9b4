"""Writes every stage of the continual rows as LaTeX, in the layout of Table 1 of Happy's paper."""

from collections.abc import Iterator

from gcdbench.results.continual import PARTS, published_entries, stage_column
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.marks import may_be_best, meaning
from gcdbench.results.render.numbers import points
from gcdbench.results.render.tex import Footnotes, escaped, fitted, tex_line, title_line
from gcdbench.results.rows import Row


def stages_as_latex(board: Leaderboard, *, published: bool) -> str:
    rows = [row for row in board.rows if board.counts(row) and row.records and row.records[0].stages]
    later = range(1, max(len(row.records[0].stages) for row in rows))
    places = [(0, "all"), *((stage, part) for stage in later for part in PARTS[:3])]
    columns, labels, footnotes = [stage_column(*place) for place in places], board.labels(rows), Footnotes()

    def block(members: list[Row]) -> Iterator[str]:
        scores = {row: [board.lines[row][column] for column in columns] for row in members}
        rivals = [scores[row] for row in members if may_be_best(row.warnings)]
        best = [points(max(each or 0 for each in own)) for own in zip(*rivals, strict=True)]
        for row in members:
            texts = ["--" if score is None else points(score) for score in scores[row]]
            if len(rivals) > 1 and may_be_best(row.warnings):
                texts = [
                    rf"\textbf{{{own}}}" if own == top else own for own, top in zip(texts, best, strict=True)
                ]
            name = escaped(" + ".join(labels[row].parts()))
            yield tex_line(name + footnotes.marks(map(meaning, row.warnings)), *texts)
            for each in published_entries(row.settings) if published else ():
                if columns[0] in (more := each["more"]):
                    mark = footnotes.marks([f"{each['source']}; {each['note']}"])
                    quoted = (f"({points(more[name])})" if name in more else "" for name in columns)
                    yield tex_line(rf"\quad published, {escaped(each['backbone'])}{mark}", *quoted)

    lines = [
        r"\toprule",
        tex_line("", "Stage 0", *(rf"\multicolumn{{3}}{{c}}{{Stage {stage}}}" for stage in later)),
        r"\cmidrule(lr){2-2}" + "".join(rf"\cmidrule(lr){{{3 * stage}-{3 * stage + 2}}}" for stage in later),
        tex_line("Method", *(part.title() for _, part in places)),
    ]
    for protocol, heading in board.headings.items():
        if members := [row for row in board.groups[protocol] if row in labels]:
            title = title_line(1 + len(columns), f"{heading.data_title()}, {heading.model_title()}")
            lines += [r"\midrule", title, *block(members)]
    notes = ["Accuracy (%) on the test images of the classes so far, as the mean over seeds."]
    if left_out := len(board.rows) - len(rows):
        notes.append(f"Rows that are static, unfinished or replaced are left out: {left_out}.")
    return fitted(
        "l" + "c" * len(columns), [*lines, r"\bottomrule"], [*map(escaped, notes), *footnotes.texts()]
    )
