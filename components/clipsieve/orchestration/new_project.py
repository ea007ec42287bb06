"""Makes a folder a git and DVC repository with clipsieve's pipeline in it. What is there already is kept."""

from pathlib import Path

from clipsieve.errors import UserError, redact
from clipsieve.orchestration.dvc_pipeline import render
from clipsieve.progress import log
from clipsieve.settings import Settings
from clipsieve.settings.dump import as_params
from clipsieve.versioning.dvc_project import dvc_errors, require_dvc
from clipsieve.versioning.git import Git

REMOTE_NAME = "storage"
FILES = ("params.yaml", "dvc.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore")


def set_up(folder: Path, settings: Settings, remote: str | None, endpoint: str | None) -> list[str]:
    """Returns the files that were committed: those that this changed, unless they hold changes of the user's too."""
    require_dvc()
    pipeline = folder / "dvc.yaml"
    if pipeline.exists() and pipeline.read_text(encoding="utf-8", errors="replace") != render():
        raise UserError(
            f"{pipeline} holds another pipeline; set up a folder of its own, "
            "or replace the file with `clipsieve dvc render > dvc.yaml`"
        )
    if endpoint and not (remote or "").startswith("s3://"):
        raise UserError("--endpoint is for an S3 remote; give --remote s3://BUCKET/PATH too")
    folder.mkdir(parents=True, exist_ok=True)
    git = Git(folder)
    if git.ask("rev-parse", "--show-toplevel") is None or git.ask("check-ignore", "."):
        git("init")
    with git.lock():
        users = _changed(git)
        _set_up_dvc(git, remote, endpoint)
        pipeline.write_text(render(), encoding="utf-8")
        if not (folder / "params.yaml").exists():
            params = as_params(settings)
            (folder / "params.yaml").write_text(redact(params), encoding="utf-8")
            if redact(params) != params:
                log.warning("params.yaml goes into git, so its URLs' logins are left out; set them in the environment")
        workdir = (folder / settings.workdir.expanduser()).resolve()
        if folder in workdir.parents:  # it holds features and models, which git must not pick up
            path = workdir.relative_to(folder).as_posix()
            if git.ask("check-ignore", f"{path}/") is None:
                with (folder / ".gitignore").open("a", encoding="utf-8") as file:
                    file.write("\n" * bool(file.tell()) + f"/{path}/\n")
        if ours := [name for name in _changed(git) if name not in users]:
            git("add", "--", *ours)
            git("commit", "--only", "--message", "Set up clipsieve", "--", *ours, env=git.identity())
    return ours


def _changed(git: Git) -> list[str]:
    return [file for file in FILES if git("status", "--porcelain", "--untracked-files=all", "--", file)]


def _set_up_dvc(git: Git, remote: str | None, endpoint: str | None) -> None:
    with dvc_errors(f"setting up {git.folder}"):
        from dvc.config import Config
        from dvc.repo import Repo

        if not (git.folder / ".dvc").exists():
            Repo.init(str(git.folder), subdir=bool(git("rev-parse", "--show-prefix"))).close()
        if remote is None:
            return
        config = Config(str(git.folder / ".dvc"))
        url = remote if "://" in remote else str(Path(remote).expanduser().resolve())
        options = {"url": url} | ({"endpointurl": endpoint} if endpoint else {})
        public = {key: redact(value) for key, value in options.items()}
        with config.edit() as shared:
            known = shared["remote"].setdefault(REMOTE_NAME, public)
            if known["url"] != public["url"]:  # earlier versions lie there
                raise UserError(f"the DVC remote {REMOTE_NAME} is {known['url']}; change it with `dvc remote modify`")
            known.update(public)
            shared["core"]["remote"] = REMOTE_NAME
        if options != public:  # the login goes where git does not look
            with config.edit("local") as local:
                local["remote"].setdefault(REMOTE_NAME, {}).update(options)
