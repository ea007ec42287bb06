import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipsieve.errors import UserError
from clipsieve.orchestration.deployment import load_deployment, set_arguments
from clipsieve.orchestration.form import RUN_FORM, field_lines, prefilled, read_form
from clipsieve.settings.load import parse_overrides

one_line = st.text(st.characters(categories=("L", "N", "P", "S"), include_characters=" "), min_size=1)


@given(one_line.map(str.strip).filter(lambda text: text not in ("", "null")))
def test_text_is_taken_as_typed(text):
    assert read_form([f"pool.path={text}"]) == {"pool.path": text}


@given(one_line | st.integers() | st.booleans() | st.none() | st.lists(one_line))
def test_a_deployments_values_survive_the_command_line(value):
    (argument,) = set_arguments({"key": value})
    assert parse_overrides([argument.removeprefix("--set=")]) == {"key": value}


def test_other_values_are_yaml_and_the_last_line_wins():
    lines = ["select.fraction=0.1", " select.fraction = 0.3 \r\n\r\nscore.methods=[clip]", "target.path=null"]
    assert read_form(lines) == {"select.fraction": 0.3, "score.methods": ["clip"], "target.path": None}


@pytest.mark.parametrize(
    ("typed", "fraction"),
    {
        ".25": 0.25,
        "0,2": 0.2,
        ",5": 0.5,
        "20%": 0.2,
        "7 %": 0.07,
        "2,5%": 0.025,
        "1": 1,
        "1e-05": 1e-5,
        "null": None,
    }.items(),
)
def test_a_fraction_is_read_as_people_write_it(typed, fraction):
    assert read_form([f"select.fraction={typed}"]) == {"select.fraction": fraction}


@pytest.mark.parametrize("typed", ["10", "0", "0%", "120%", "-0.2", "1,000", "0_1", "0.2.", "true", "nan", "0.1 # 0.2"])
def test_any_other_fraction_is_refused_by_name(typed):
    with pytest.raises(UserError, match=f"select.fraction is '{typed}'"):
        read_form([f"select.fraction={typed}"])


@pytest.mark.parametrize("typed", ["medical, vtab/pcam", "medical vtab/pcam,", "[medical, vtab/pcam]"])
def test_benchmarks_are_listed_as_people_write_them(typed):
    assert read_form([f"evaluate.benchmarks={typed}"]) == {"evaluate.benchmarks": ["medical", "vtab/pcam"]}


def test_a_list_among_the_defaults_fills_its_field_in_and_is_read_back():
    defaults = {"evaluate.benchmarks": ["medical", "general"]}
    assert read_form(field_lines(RUN_FORM, {"benchmarks": prefilled(RUN_FORM["benchmarks"], defaults)})) == defaults


def test_a_run_on_another_mlflow_does_not_link_to_the_deployments():
    assert read_form(["tracking.uri=http://localhost:1"])["tracking.ui_url"] is None
    assert read_form(["tracking.ui_url=http://localhost:2", "tracking.uri=http://localhost:1"])["tracking.ui_url"]


def test_an_empty_field_sets_nothing():
    assert read_form(["pool.path=", "select.fraction= ", ""]) == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("select.fractoin=0.3", "did you mean select.fraction"),
        ("select.fractoin=", "did you mean select.fraction"),
        ("select.fraction: 0.3", "is not KEY=VALUE"),
        ("tracking.uri=http://localhost:1", "is fixed"),
        ("tracking={uri: 'http://localhost:1'}", "is fixed"),
    ],
)
def test_mistakes_in_the_form(line, message):
    with pytest.raises(UserError, match=message):
        read_form([line], fixed=["tracking.uri"])


def test_a_tasks_own_needs_go_over_those_of_its_kind(tmp_path):
    file = tmp_path / "deployment.yaml"
    file.write_text("gpu: {memory: 64Gi}\nlight: {cpu: 2}\ntasks: {train: {gpus: 8}, hygiene: {gpus: 0}}")
    needs = load_deployment(file).needs
    assert (needs("train").gpus, needs("train").memory, needs("embed").gpus) == (8, "64Gi", 1)
    assert (needs("hygiene").gpus, needs("select").gpus, needs("select").cpu) == (0, 0, "2")


def test_a_stage_that_decodes_images_gets_cpus_for_each_gpu_unless_they_are_set(tmp_path):
    file = tmp_path / "deployment.yaml"
    file.write_text("tasks: {train: {gpus: 4}, evaluate: {gpus: 2, cpu: 3}}")
    assert [load_deployment(file).needs(it).cpu for it in ("embed", "train", "evaluate", "score")] == [
        "10",
        "40",
        "3",
        "8",
    ]
    file.write_text("gpu: {cpu: 6}")
    assert load_deployment(file).needs("embed").cpu == "6"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu: {gpu: 2}", "gpu.gpu: there is no such key"),
        ("tasks: {trian: {}}", "did you mean train"),
        ("light: {memory: 8 GB}", "light.memory"),
        ("train_nodes: 2", "needs `runner: kubernetes`"),
        ("format: 2", "format"),
        ("", "is empty"),
    ],
)
def test_mistakes_in_the_deployment(tmp_path, text, message):
    (file := tmp_path / "deployment.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_deployment(file)
