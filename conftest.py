"""`pytest` runs the tests; `pytest --benchmark` runs the benchmarks instead."""

import os

import hypothesis
import pytest
import torch

from tests import assets

MAX_WORKER_COUNT = 8

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run bench/ instead of tests/")
    parser.addoption(
        "--scale", type=float, default=1.0, help="multiplies the benchmarks' sample counts"
    )


def pytest_xdist_auto_num_workers(config):
    """Run the whole suite on one single-threaded worker per core; named paths run in-process."""
    if config.getoption("--benchmark") or config.args_source is pytest.Config.ArgsSource.ARGS:
        return 0
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    return min(os.cpu_count() or 1, MAX_WORKER_COUNT)


def pytest_ignore_collect(collection_path, config):
    ignored = "tests" if config.getoption("--benchmark") else "bench"
    return collection_path.is_relative_to(config.rootpath / ignored) or None


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def multiple_threads():
    """Exercise the CPU kernels' parallel paths, which a single-threaded worker would skip."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(thread_count, 2))
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def data_dir():
    return assets.get_data_directory() or pytest.skip("THUNDERNNA_DATA is not set")


@pytest.fixture
def robust_cnn(data_dir):
    return assets.load_robust_mnist_cnn()


@pytest.fixture(scope="session")
def digits(data_dir):
    return assets.load_mnist()


@pytest.fixture
def resnet18(data_dir):
    return assets.load_resnet18()


@pytest.fixture(scope="session")
def photos(data_dir):
    return assets.load_photos()
