import os
import sys
from unittest.mock import patch

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.building")
collect_ignore = ["gpu", "on_gpu", "serving/test_on_ray.py", "wasm"] * (sys.platform != "linux")


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="also run the tests that are marked `full`, and every instruction set"
    )


def _is_quick(item):
    """Of the instruction sets, the quick tier has this machine's best, and no WebAssembly twin of a test."""
    from tests.building import RUNNABLE_ISAS

    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_twin = parameters.get("isa") not in (None, RUNNABLE_ISAS[0]) or str(parameters.get("target")).startswith("wasm")
    return not (is_twin or item.get_closest_marker("full"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def pytest_runtest_setup(item):
    for system, is_here in (("linux", sys.platform == "linux"), ("posix", os.name == "posix")):
        if item.get_closest_marker(system) and not is_here:
            pytest.skip(f"needs {system}")


@pytest.fixture
def g(request):
    """An empty model, with random numbers seeded by the test's name."""
    from tests.building import Graph

    return Graph(request.node.name)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ILC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def _cached_c():
    from ilc.targets.codegen import toolchain
    from tests.c_cache import caching

    with patch.object(toolchain, "run", caching()):
        yield
