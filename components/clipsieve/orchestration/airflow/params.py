"""The forms, as Airflow shows and checks them."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import Param
from pydantic import TypeAdapter

from clipsieve.orchestration.deployment import Deployment
from clipsieve.orchestration.form import ABOUT_OVERRIDES, FormField
from clipsieve.pipeline.config.load import flatten, setting_fields


def form_params(form: Mapping[str, FormField], deployment: Deployment, **others: Param) -> dict[str, Any]:
    """Each field has its setting's type and limits. Left empty, it leaves the setting as it is."""
    settings, defaults = dict(setting_fields()), flatten(deployment.defaults)
    params = {}
    for name, field in form.items():
        setting = settings[field.setting]
        schema = TypeAdapter(setting.rebuild_annotation()).json_schema()
        schema["type"] = ["null", schema.get("type", "string")]
        schema.pop("anyOf", None)
        if "enum" in schema:
            schema["enum"].append(None)
            schema["values_display"] = {"null": "as in the settings"}
        usual = f" Unless the settings say otherwise: {setting.default}." if setting.default else ""
        params[name] = Param(defaults.get(field.setting), title=name.title(), description=field.about + usual, **schema)
    overrides = Param(
        None, type=["null", "array"], items={"type": "string"}, title="Overrides", description_md=ABOUT_OVERRIDES
    )
    return params | others | {"overrides": overrides}
