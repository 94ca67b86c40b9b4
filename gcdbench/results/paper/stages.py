"""Lays out every stage of the continual rows, as Table 1 of Happy's paper does."""

from gcdbench.results.continual import PARTS, stage_column
from gcdbench.results.leaderboard import Leaderboard
from gcdbench.results.paper.notes import Marks, notes_on
from gcdbench.results.paper.table import Group, PaperTable, Text, score_cell, with_best_in_bold


def stages_table(board: Leaderboard, *, published: bool) -> PaperTable:
    rows = [row for row in board.rows if board.counts(row) and row.records and row.records[0].stages]
    stages = range(max(len(row.records[0].stages) for row in rows))
    parts = {stage: PARTS[: 3 if stage else 1] for stage in stages}
    columns = [stage_column(stage, part) for stage in stages for part in parts[stage]]
    labels, unequal, marks, blocks = board.labels(rows), board.unequal_among(rows), Marks(), {}
    for protocol, heading in board.headings.items():
        lines = []
        for row in (row for row in board.groups[protocol] if row in labels):
            name = " + ".join(labels[row].parts())
            own = marks.of_notes(notes_on(row, name, unequal.get(row, ()), about_data=True))
            lines.append([Text(name, marks=own), *(score_cell(board.lines[row][each]) for each in columns)])
            quoted = (
                [each for each in board.published.beside(row) if columns[0] in each.more] if published else []
            )
            for each in quoted[:1]:
                own = marks.of_quote(each.score) + marks.of_notes(filter(None, [each.note]))
                lead = Text(f"{name}, published", marks=own)
                lines.append([lead, *(score_cell(each.more.get(column)) for column in columns)])
        if lines:
            blocks[f"{heading.data_title()}, {heading.model_title()}"] = with_best_in_bold(lines)
    notes = ["Accuracy (%) on the test images of the classes so far, as the mean over seeds."]
    if left_out := len(board.rows) - len(rows):
        notes.append(f"Rows that are static, unfinished or replaced are left out: {left_out}.")
    groups = [Group(Text(f"Stage {stage}"), [part.title() for part in parts[stage]]) for stage in stages]
    return PaperTable(["Method"], groups, blocks, marks.after(notes))
