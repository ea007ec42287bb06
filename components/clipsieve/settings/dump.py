"""Settings written back out as a commented `params.yaml`."""

import io
import textwrap

from ruamel.yaml import YAML, CommentedMap, RoundTripRepresenter, SafeRepresenter

from clipsieve.settings import Settings
from clipsieve.settings.section import Section

# What people decide. The others have defaults that suit most runs.
MAIN_SETTINGS = {
    *("workdir", "seed", "model.name", "pool.path", "target.path", "select.method", "select.fraction"),
    *("synthesize.pairs", "train.scope", "train.data", "evaluate.path", "evaluate.benchmarks"),
    *("version.name", "publish.name", "tracking.uri"),
}
HEADER = "# The main settings. `clipsieve settings --all` lists the others, and any of them can be added here.\n"


class _SpelledOutNull(RoundTripRepresenter):
    """A subclass, since representers are registered on the class and would change every other YAML file's nulls."""


_SpelledOutNull.add_representer(type(None), SafeRepresenter.represent_none)


def as_params(settings: Settings, *, everything: bool = False) -> str:
    """The main settings, and any other that differs from its default."""

    def commented(section: Section, prefix: str) -> CommentedMap:
        shown, indent = CommentedMap(), 2 * prefix.count(".")
        for name, dumped in section.model_dump(mode="json").items():
            field, value = type(section).model_fields[name], getattr(section, name)
            if isinstance(value, Section):
                dumped = commented(value, f"{prefix}{name}.")
                if not dumped:
                    continue
            elif not (everything or prefix + name in MAIN_SETTINGS or value != field.default):
                continue
            shown[name] = dumped
            comment = textwrap.fill(field.description or "", 116 - indent) or (None if indent else "\n")
            shown.yaml_set_comment_before_after_key(name, before=comment, indent=indent)
        return shown

    yaml, text = YAML(), io.StringIO()
    yaml.width, yaml.Representer = 1000, _SpelledOutNull
    yaml.dump(commented(settings, ""), text)
    return text.getvalue() if everything else f"{HEADER}\n{text.getvalue()}"
