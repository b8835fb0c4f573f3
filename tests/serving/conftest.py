from contextlib import chdir
from types import SimpleNamespace

import pytest

import ilc
from tests import folders
from tests.building import Graph
from tests.runtime import test_chat


@pytest.fixture(scope="session")
def paths(tmp_path_factory):
    """An embedding model and a chat model."""
    with chdir(folder := tmp_path_factory.mktemp("served")):
        files = {"tokenizer.json": folders.tokenizer(), **folders.pooling("mean_tokens", "Normalize")}
        ilc.compile(folders.write_folder(folders.encoder(Graph("encoder")), files, "encoder"), output="e.ilc")
        test_chat.write_folder(max_new_tokens=None)
        ilc.compile("folder", output="lm.ilc", verify=False)
    return SimpleNamespace(e=folder / "e.ilc", lm=folder / "lm.ilc")


@pytest.fixture
def models(paths):
    return {name: ilc.load(path) for name, path in vars(paths).items()}
