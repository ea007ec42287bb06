"""The forms, as Airflow shows and checks them.

Every value is typed into a plain text box, since the other widgets change it without a word: the number box clamps it
and drops keystrokes, and the drop-down forgets what was typed but not picked. The browser picks the text box when the
first type is `string` and there are `examples`. It never reads `anyOf`, so the limits that the server checks go there.
"""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import Param
from pydantic import TypeAdapter

from clipsieve.orchestration.deployment import Deployment
from clipsieve.orchestration.form import ABOUT_OVERRIDES, FormField, prefilled
from clipsieve.settings.load import flatten, setting_fields


def form_params(form: Mapping[str, FormField], deployment: Deployment, **others: Param) -> dict[str, Any]:
    """Each field has its setting's limits. Left empty, it leaves the setting as it is."""
    settings, defaults = dict(setting_fields()), flatten(deployment.defaults)
    if deployment.demo:
        defaults["pool.path"] = deployment.demo["pool.path"]
    params = {}
    for name, field in form.items():
        setting = settings[field.setting]
        limits = TypeAdapter(setting.rebuild_annotation()).json_schema()
        if field.examples:
            schema = number_schema(limits, field.examples)
        elif choices := list(field.choices):
            schema = {"type": ["null", "string"], "anyOf": [{"type": "null"}, {"enum": choices}], "examples": choices}
        else:
            schema = {"type": ["null", "string"], "anyOf": [{"type": "null"}, limits]}
        usual = f" Unless the settings say otherwise: {setting.default}." if setting.default else ""
        text = prefilled(field, defaults) or None
        params[name] = Param(text, title=name.title(), description=field.about + usual, **schema)
    overrides = Param(
        None, type=["null", "array"], items={"type": "string"}, title="Overrides", description_md=ABOUT_OVERRIDES
    )
    return params | others | {"overrides": overrides}


def number_schema(limits: Mapping[str, Any], examples: tuple[str, ...]) -> dict[str, Any]:
    """Text from the browser, which the first task reads, or a number from the API."""
    return {
        "type": ["null", "string", "number"],
        "anyOf": [{"type": ["null", "string"]}, limits],
        "examples": list(examples),
    }
