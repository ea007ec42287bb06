"""Settings written back out as a commented `params.yaml`."""

import io
import textwrap

from ruamel.yaml import YAML, CommentedMap, RoundTripRepresenter, SafeRepresenter

from clipsieve.settings import Settings
from clipsieve.settings.section import Section


class _SpelledOutNull(RoundTripRepresenter):
    """A subclass, since representers are registered on the class and would change every other YAML file's nulls."""


_SpelledOutNull.add_representer(type(None), SafeRepresenter.represent_none)


def as_params(settings: Settings) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width, yaml.Representer = 1000, _SpelledOutNull
    yaml.dump(_commented(settings, indent=0), text)
    return text.getvalue()


def _commented(section: Section, indent: int) -> CommentedMap:
    values = CommentedMap(section.model_dump(mode="json"))
    for name, value in section:
        if isinstance(value, Section):
            values[name] = _commented(value, indent + 2)
        about = type(section).model_fields[name].description or ""
        comment = textwrap.fill(about, 116 - indent) or (None if indent else "\n")
        values.yaml_set_comment_before_after_key(name, before=comment, indent=indent)
    return values
