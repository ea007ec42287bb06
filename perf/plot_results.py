"""Draws the README's plot of score against time, from the table "From a pool to a model" in docs/speed.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
OURS, OTHERS = "#1f6fb2", "#6b6b6b"


def table_rows() -> list[dict[str, str]]:
    section = (DOCS / "speed.md").read_text(encoding="utf-8").split("## From a pool to a model")[1].split("\n## ")[0]
    table = next(paragraph for paragraph in section.split("\n\n") if paragraph.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for row in table_rows():
        name, score = row["Training"].replace("`", ""), float(row["Medical"])
        minutes = int(re.sub(r"\D", "", row["Time"]) or 0) / 60
        colour, side = OURS if name.startswith("the ") else OTHERS, "right" if minutes > 200 else "left"
        above = name == "the default" or not minutes
        axes.plot(minutes, score, "o", color=colour, markersize=8, clip_on=False)
        offset = (6 if side == "left" else 0, 8 if above else -17)
        axes.annotate(f"{name}: {score}", (minutes, score), offset, textcoords="offset points", ha=side, color=colour)
    axes.set(xlabel="Minutes of one CPU core, from images to model", ylabel="Medical accuracy, mean of 7 sets")
    axes.set(xlim=(0, None), ylim=(35, 87))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    figure.savefig(DOCS / "images" / "score-against-time.png", dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    main()
