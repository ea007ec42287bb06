"""Settings of what happens to a run's results: measuring, showing, versioning, registering and promoting them."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from clipsieve.settings.inputs import Encoding, OrNone, Source
from clipsieve.settings.section import Section

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ())]


class Evaluate(Section):
    path: Path | None = None
    """Your own benchmarks: one, or a folder of them. With neither this nor `benchmarks`, nothing is evaluated."""
    general: Names = ()
    """Those under `path` that count in the general mean. Well-known general sets need no listing."""
    domain: Names = ()
    """Those under `path` that count in the domain mean although they have the name of a general set."""
    benchmarks: Names = ()
    """Published benchmarks: the suites `medical` and `general`, or names from `clipsieve benchmarks list`."""
    downloads: Path | None = None
    """Where `clipsieve benchmarks fetch` keeps them. Unset: `benchmarks` in the workdir."""
    medmnist_side: Literal[28, 64, 128, 224] = 224
    """The image size at which the MedMNIST sets are fetched and measured."""
    split: Literal["test", "val"] = "test"
    """Which split of your own benchmarks is measured."""
    images: str | None = None
    """The folder, archive or glob that holds the images of your tables. Unset: beside each table."""
    image_column: str | None = None
    """The column of your tables that holds the image. Unset: found, as for a pool."""
    caption_column: str | None = None
    """The column that holds the captions. Naming it makes the task retrieval."""
    label_column: str | tuple[str, ...] | None = None
    """The column that holds the class, or a list with a column for each label."""
    split_column: Annotated[str | None, OrNone] = None
    """The column that names each row's split, or `none`."""
    group_column: Annotated[str | tuple[str, ...] | None, OrNone] = None
    """What holds the patient or case; a list such as `[site, patient]` is one id; or `none`."""
    group_scope: str | dict[str, str] | None = None
    """Whose ids those are, as `pool.group_scope`: one name for all your benchmarks, or one for each by its name."""
    templates: Names = ()
    """Prompts, with `{c}` for the class. In a folder of benchmarks, those with their own file keep it."""
    class_names: tuple[str, ...] | dict[str, str] = ()
    """The words for each class: a list for labels 0, 1, ..., or a mapping from labels or folder names."""
    encoding: Encoding = "utf-8-sig"
    """Of your tables."""

    @field_validator("templates")
    @classmethod
    def _mark_the_class(cls, templates: tuple[str, ...]) -> tuple[str, ...]:
        if not all("{c}" in template for template in templates):
            raise ValueError("mark the class name in each with {c}")
        return templates

    def source(self) -> Source:
        """How your own benchmarks are read, in the terms of a pool."""
        shared = Source.model_fields.keys() & type(self).model_fields.keys() - {"path", "templates", "group_scope"}
        return Source(**{name: getattr(self, name) for name in shared})


class Report(Section):
    enabled: bool = True
    """Whether the run ends with an HTML page about it. MLflow gets a copy without pictures or captions."""
    pictures: bool = True
    """Whether the page in the workdir shows small copies of your images."""
    results: bool = True
    """Whether the page waits for training and evaluation. Without them, `--until report` shows the subset at once."""
    sample: int = Field(4000, ge=100, le=50_000)
    """The most pairs of the pool, and of the subset, that the charts are drawn from."""
    prototypes: int = Field(60, ge=0)
    """The most synthesized pairs on the contact sheet. Each adds about 25 kB."""


class Version(Section):
    name: str | None = None
    """Versions the subset with DVC, under the git tags `NAME@v1`, `NAME@v2` and so on. Unset: no versioning."""
    repository: Path = Path()
    """A folder in the git and DVC repository that holds the versions. `clipsieve init` makes one."""
    remote: str | None = None
    """The name of the DVC remote that gets the data. Unset: DVC's default remote, if there is one."""
    git_remote: str | None = None
    """A git remote that gets the tag, with the commits that lead to it. Unset: the tag stays in the repository."""

    @field_validator("name")
    @classmethod
    def _fits_in_a_tag_and_a_path(cls, name: str | None) -> str | None:
        if name is not None and (len(name) > 100 or not re.fullmatch(r"[a-zA-Z0-9]+([._-][a-zA-Z0-9]+)*", name)):
            raise ValueError("use up to 100 letters and digits, with single dashes, dots or underscores between them")
        return name


class Publish(Section):
    name: str = "clipsieve"
    """The registered model in MLflow. The latest run's version is `models:/NAME@candidate`."""

    @field_validator("name")
    @classmethod
    def _fits_in_a_model_uri(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,199}", name):
            raise ValueError("use letters, digits, dots, dashes and underscores")
        return name


class Promote(Section):
    min_domain_gain: float = Field(0, ge=0, le=100)
    """The whole interval of the gain on the domain must lie above this many points."""
    max_general_loss: float | None = Field(3, ge=0, le=100)
    """The interval of the loss of general accuracy must end within this many points. Null: no limit."""
    max_benchmark_loss: float | None = Field(3, ge=0, le=100)
    """No single benchmark may clearly lose more than this many points. Null: no limit."""
    confidence: float = Field(0.95, ge=0.5, le=0.999)
    """The coverage of the intervals."""

    def loss_limit(self, kind: str) -> float | None:
        """For one benchmark. A general one may always lose as much as the general mean may."""
        if kind != "general" or self.max_benchmark_loss is None:
            return self.max_benchmark_loss
        return None if self.max_general_loss is None else max(self.max_benchmark_loss, self.max_general_loss)


class Tracking(Section):
    enabled: bool = True
    """Whether MLflow records runs and registers models."""
    uri: str | None = None
    """An MLflow server or database. Unset: `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the workdir."""
    ui_url: str | None = None
    """The server's address in a browser, for links, where that differs from `tracking.uri`."""
    experiment: str = Field("clipsieve", min_length=1)
    """The experiment that holds the runs."""
    share_examples: bool = False
    """Whether your pairs may leave the workdir: the whole report for MLflow, and the prototypes' captions for DVC."""
