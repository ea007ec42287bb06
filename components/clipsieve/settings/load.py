"""Settings from `params.yaml` and `KEY=VALUE` overrides, with one clear message for each mistake."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError

from clipsieve.errors import UserError, suggestion
from clipsieve.settings import Settings
from clipsieve.settings.section import Section

DEFAULT_PARAMS = Path("params.yaml")


def load_settings(params: str | Path | None = None, overrides: Mapping[str, object] | None = None) -> Settings:
    """Read `params`, or `./params.yaml` if there is one, then apply `overrides`, which has dotted keys."""
    if params is None and DEFAULT_PARAMS.is_file():
        params = DEFAULT_PARAMS
    from_file = read_params(Path(params)) if params else {}
    return settings_from(flatten(from_file) | flatten(overrides or {}))


def settings_from(values: Mapping[str, object]) -> Settings:
    """Validate values given by dotted key, by section, or both. Reads no file."""
    known = dict(setting_fields())
    tree: dict[str, Any] = {}
    for key, value in flatten(values).items():
        if key not in known:
            raise UserError(unknown_key(key, list(known)))
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as errors:
        error = errors.errors()[0]
    if error["type"] == "value_error" and isinstance(error["input"], dict):  # a conflict within a section
        raise UserError(str(error["ctx"]["error"]))
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    advice = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise UserError(f"{key} is {error['input']!r}; {advice.replace('a valid tuple', 'a list, like [a, b]')}")


def parse_overrides(assignments: Iterable[str]) -> dict[str, object]:
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"{assignment!r} is not KEY=VALUE; write it like select.fraction=0.1")
        overrides[key.strip()] = _parse_yaml(value, f"the value of {key}")
    return overrides


def read_params(path: Path) -> Mapping[str, object]:
    if not path.exists() or path.is_dir():
        raise UserError(f"there is no settings file {path}; check the path")
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict | None):
        raise UserError(f"{path} does not hold settings; write lines like `seed: 0`")
    return values or {}


def setting_fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from setting_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(values: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Nested settings by dotted key. A section with nothing under it sets nothing."""
    known = dict(setting_fields())
    flat: dict[str, object] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in known:
            flat |= flatten(value, f"{key}.")
        elif value is not None or not any(setting.startswith(f"{key}.") for setting in known):
            flat[key] = value
    return flat


def _parse_yaml(text: str | bytes, origin: str) -> object:
    try:
        return YAML(typ="safe", pure=True).load(text)  # YAML 1.2, in which 1e-6 is a number and `no` is a word
    except (YAMLError, ValueError, TypeError) as error:  # the last two: a date such as 2024-13-01, or {{c}}
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or ("it is not UTF-8 text" if isinstance(error, YAMLError) else error)
        raise UserError(f"{origin}{line} is not valid YAML: {problem}; indent with spaces and quote text") from None


def unknown_key(key: str, known: list[str]) -> str:
    if members := [setting for setting in known if setting.startswith(f"{key}.")]:
        return f"{key} is a section, not a setting; set one of {', '.join(members)}"
    same_name = [setting for setting in known if setting.endswith(f".{key}")]
    hint = f"did you mean {' or '.join(same_name)}?" if same_name else suggestion(key, known)
    return f"unknown setting {key}; {hint if hint.endswith('?') else '`clipsieve settings --all` lists them'}"
