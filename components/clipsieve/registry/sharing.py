"""What MLflow may hold of a stage's output. Whatever is not listed here stays in the workdir.

Numbers and settings go. Pictures, captions and the names of single files go only with `tracking.share_examples`.
"""

import shutil
from pathlib import Path

from clipsieve.models.folders import WEIGHTS_FILE, support_files

REPORT, REPORT_WITHOUT_EXAMPLES = "log/report.html", "log/without_examples/report.html"

RUN_FILES = {
    "train": ("log/curves.csv", "log/tradeoff.csv"),
    "evaluate": ("metrics.json",),
    "report": (REPORT_WITHOUT_EXAMPLES,),
}
RUN_FILES_WITH_EXAMPLES = RUN_FILES | {"report": (REPORT,)}
# Of a summary's texts. Never its headline, which is free to quote an example.
RUN_TEXTS = {
    "select": ("subset",),
    "synthesize": ("decoder",),
    "train": ("scope", "objective"),
    "version": ("tag", "content", "commit", "repository", "remote", "pool"),
    "publish": ("name", "uri"),
}
COMPARISON_FILES = ("compare.csv", "compare.json", "compare.png")


def model_files(trained: Path) -> dict[str, Path]:
    """The open_clip folder, its card and its heads, by their names in the folder."""
    files = [trained / WEIGHTS_FILE, trained / "README.md", trained / "heads" / "heads.safetensors"]
    return {file.relative_to(trained).as_posix(): file for file in (*files, *support_files(trained)) if file.is_file()}


def copy_evaluation(evaluation: Path, out: Path) -> None:
    """The scores, and the predictions without the images' names. Two models' rows are paired by their order."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for file in evaluation.glob("predictions/*/*.parquet"):
        rows, copy = pq.read_table(file), out / file.relative_to(evaluation)
        cell_types = {column.name: getattr(column.type, "value_type", column.type) for column in rows.schema}
        copy.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows.select([name for name, kind in cell_types.items() if pa.types.is_primitive(kind)]), copy)
    shutil.copyfile(evaluation / "metrics.json", out / "metrics.json")
