"""The forms as Airflow shows and checks them. A field that is left empty leaves its setting as it is.

Every value is typed into a plain text box, since the other widgets change it without a word: the number box clamps
it and drops keystrokes, and the drop-down forgets what was typed but not picked. The browser picks the text box
when the first type is `string` and there are `examples`. It never reads `anyOf`, so the server's limits go there.
"""

from collections.abc import Collection, Mapping
from typing import Any

from airflow.sdk import Param
from pydantic import TypeAdapter

from clipsieve.orchestration import form
from clipsieve.orchestration.deployment import Deployment
from clipsieve.settings.load import flatten, setting_fields


def run_params(stages: Collection[str], deployment: Deployment) -> dict[str, Param]:
    return _fields(form.run_form(stages), deployment, of_demo="pool.path") | overrides_param()


def promote_params(deployment: Deployment) -> dict[str, Param]:
    fields = _fields(form.PROMOTE_FORM, deployment, of_demo="publish.name")
    version = _number_schema({"type": "integer", "minimum": 1}, examples=("candidate",))
    params = {"name": fields["name"], "version": Param(None, form.ABOUT_VERSION, title="Version", **version)}
    if not deployment.approvers:
        params["approval"] = Param(True, "Wait for a person to approve.", type="boolean", title="Approval")
    evaluate = Param(False, form.ABOUT_EVALUATE_CHAMPION, type="boolean", title="Evaluate champion")
    return params | {"evaluate_champion": evaluate} | fields | overrides_param()


def overrides_param() -> dict[str, Param]:
    lines: dict[str, Any] = {"type": ["null", "array"], "items": {"type": "string"}}
    return {"overrides": Param(None, title="Overrides", description_md=form.ABOUT_OVERRIDES, **lines)}


def _fields(fields: Mapping[str, form.FormField], deployment: Deployment, of_demo: str) -> dict[str, Param]:
    """`of_demo` is the one setting that the demo fills in, and by which a task knows a run of the demo."""
    settings, defaults, fixed = dict(setting_fields()), flatten(deployment.defaults), flatten(deployment.fixed)
    if deployment.demo:
        defaults[of_demo] = deployment.demo[of_demo]
    params = {}
    for name, field in fields.items():
        setting = settings[field.setting]
        schema: dict[str, Any] = {"type": ["null", "string"]}
        if field.examples:
            schema = _number_schema(TypeAdapter(setting.rebuild_annotation()).json_schema(), field.examples)
        elif choices := list(field.choices):
            schema |= {"anyOf": [{"type": "null"}, {"enum": choices}], "examples": choices}
        usual = f" Unless the settings say otherwise: {setting.default}." if setting.default else ""
        about = "This deployment fixes it." if field.setting in fixed else field.about + usual
        text = None if field.setting in fixed else form.prefilled(field, defaults) or None
        params[name] = Param(text, about, title=name.replace("_", " ").capitalize(), **schema)
    return params


def _number_schema(limits: Mapping[str, Any], examples: tuple[str, ...]) -> dict[str, Any]:
    """Text from the browser, which the first task reads, or a number from the API."""
    return {
        "type": ["null", "string", "number"],
        "anyOf": [{"type": ["null", "string"]}, limits],
        "examples": list(examples),
    }
