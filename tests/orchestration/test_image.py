"""What the component image must hold. Only `make cluster` builds it."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMPONENT = (ROOT / "docker/Dockerfile").read_text().partition("AS component")[2].replace("\\\n", " ")


def test_torch_compile_finds_a_compiler():
    assert {"gcc", "g++", "libc6-dev"} <= set(re.search(r"apt-get install.*", COMPONENT)[0].split())


def test_it_has_the_extras_that_stages_and_export_need():
    lines = re.findall(r"locked .*--extra synth.*", (ROOT / "docker/Dockerfile").read_text())
    assert [re.findall(r"--extra (\w+)", line) for line in lines] == [["dvc", "onnx", "s3", "synth"]] * 2


def test_the_driver_is_found_where_gke_mounts_it():
    assert re.search(r"ENV .* PATH=\S*/usr/local/nvidia/bin", COMPONENT)
    assert re.search(r"ENV .* LD_LIBRARY_PATH=/usr/local/nvidia/lib64", COMPONENT)


def test_the_docs_name_the_driver_that_the_locked_cuda_needs():
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    (cuda,) = {package["version"].split(".")[0] for package in packages if package["name"] == "nvidia-cuda-runtime"}
    oldest_driver = {"12": 525, "13": 580}[cuda]
    assert f"driver {oldest_driver} or later" in (ROOT / "docs/kubernetes.md").read_text()
