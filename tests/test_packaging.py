import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from runtally_api.executor.v1.executor_pb2_grpc import GRPC_GENERATED_VERSION

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_floor_of_grpcio_is_what_the_generated_code_demands():
    assert f"grpcio>={GRPC_GENERATED_VERSION}" in PYPROJECT["project"]["dependencies"]


def test_every_dependency_has_a_pin_that_it_allows():
    pins = map(Requirement, (ROOT / "constraints.txt").read_text().splitlines())
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    groups = [
        PYPROJECT["project"]["dependencies"],
        *PYPROJECT["project"]["optional-dependencies"].values(),
        *PYPROJECT["dependency-groups"].values(),
    ]
    for requirement in (Requirement(text) for group in groups for text in group):
        if requirement.name != "runtally":
            version = versions.get(canonicalize_name(requirement.name))
            assert version and version in requirement.specifier, f"{requirement}: run make pins"
