import gc
import os
import sys

import cloudpickle
import pytest

from parlab import ranks
from parlab.ranks import processes, settings


def pytest_configure(config):
    # Most tests are written for CPU ranks, and two workers would wait for each other's GPUs.
    # Those marked gpu set no variable, since reading one needs pydantic, which their machine may lack.
    if config.option.markexpr != "gpu":
        os.environ.setdefault("PARLAB_DEVICE", "cpu")
    # With torch loaded, the usual threshold makes the collector a tenth of this process's work.
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests last until the end


@pytest.fixture(autouse=True)
def gpus_for_those_that_ask(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("PARLAB_DEVICE", raising=False)
        monkeypatch.setattr(settings, "DEFAULTS", settings.Settings(gpu_wait=240))  # for the other worker


@pytest.fixture(autouse=True, scope="module")
def libraries_imported_once(request):
    """The host imports them for every rank. With a GPU, it must not risk starting CUDA."""
    processes._preloaded.clear()  # a new host need not import what earlier tests asked for
    ranks.preload("pytest")  # which a test's function needs for its asserts
    if hasattr(request.module, "transformers"):
        from parlab.gpu import cuda

        if not cuda.count():
            ranks.preload("transformers.models.llama.modeling_llama")
            ranks.preload("peft")


def pytest_ignore_collect(collection_path, config):
    # `pytest -m gpu` must not need what only the other tests import.
    if config.option.markexpr == "gpu" and collection_path.name.startswith("test_"):
        return "mark.gpu" not in collection_path.read_text() or None


def pytest_collection_modifyitems(items):
    # Test functions then reach the ranks as a cell's do, and no rank has to import a test module.
    for name, module in list(sys.modules.items()):
        if name.startswith("tests.") and name.rpartition(".")[2].startswith("test_"):
            cloudpickle.register_pickle_by_value(module)
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        from parlab.gpu import cuda

        for item in needing_gpu:
            item.add_marker(pytest.mark.skipif(not cuda.count(), reason="no CUDA device"))
