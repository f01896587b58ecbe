"""`pytest -m gpus` runs the GPU tests, and needs no package beyond pytest. Every other run hides the GPUs."""

import collections
import contextlib
import faulthandler
import gc
import os
import random
import re
import signal
import tempfile

import pytest
import torch

with contextlib.suppress(ModuleNotFoundError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")

# No test may read or change the user's tuning table.
_data_home = tempfile.TemporaryDirectory()
os.environ["XDG_DATA_HOME"] = _data_home.name
# Ranks that are streams of one GPU would deadlock if two shared a hardware queue.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
# Tests fork their ranks, which is safe only while PyTorch has started no thread pool.
torch.set_num_threads(1)
# A shell ignores Ctrl-C in its background jobs, and the tests that send one would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_HAS_GPU_TESTS = re.compile(r"mark\.gpus\(|@on_gpus\(|def test\w*\([^)]*\bdevice\b")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--rehearse", action="store_true", help="with -m gpus, run those that take `device` on the CPU")
    parser.addoption("--exhaustive", action="store_true", help="run every case where a plain run takes a sample")
    parser.addoption("--one-in", type=int, default=1, help="of each parametrized test's cases, run one in so many")
    parser.addoption("--sample-seed", default="", help="decides which cases --one-in takes")
    parser.addoption("--unattended", action="store_true", help="print failures at once, and fail if no test passes")
    if not _has_timeout_plugin(pluginmanager):
        parser.addini("timeout", "seconds after which a test's process prints its stacks and exits")


def pytest_configure(config):
    config.addinivalue_line("markers", "every_case: --one-in leaves it whole")
    config.addinivalue_line("markers", "smoke: the GPU report runs it first")
    config.addinivalue_line("markers", "processes: the GPU report's tests with one process per rank")
    config.addinivalue_line("markers", "peer_access: needs GPUs that can write to each other's memory")
    config.addinivalue_line("markers", "stand_in: needs a machine that only the stand-in can be")
    config.addinivalue_line("markers", "not_in_ci: left out of CI's short run on the stand-in")
    if not _selects_gpu_tests(config) or config.option.rehearse:
        # With a GPU visible, a backward pass starts autograd's threads, and the tests cannot fork after that.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.option.one_in > 1:
        config.pluginmanager.register(_Sampling())
    if not _has_timeout_plugin(config.pluginmanager):
        config.pluginmanager.register(_Timeouts(config))
    if config.option.unattended and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Unattended(config))


def _selects_gpu_tests(config):
    return re.match(r"gpus( and |$)", config.option.markexpr.strip()) is not None


def _has_timeout_plugin(pluginmanager):
    return pluginmanager.has_plugin("timeout") or pluginmanager.has_plugin("pytest_timeout")


def pytest_ignore_collect(collection_path, config):
    # The other files may import packages that a GPU machine lacks.
    if _selects_gpu_tests(config) and collection_path.suffix == ".py":
        return None if _HAS_GPU_TESTS.search(collection_path.read_text()) else True


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config, items):
    def device_of(item):
        return item.callspec.params.get("device") if hasattr(item, "callspec") else None

    if config.option.rehearse:
        items[:] = [item for item in items if device_of(item) != "cuda"]
        for item in items:
            if device_of(item) == "cpu":
                item.add_marker(pytest.mark.gpus(0))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection scans all of PyTorch's and transformers' objects again.


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        if not _selects_gpu_tests(item.config):
            pytest.skip("GPU tests run only under `-m gpus`")
        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} CUDA device(s), and there are {torch.cuda.device_count()}")
    if item.get_closest_marker("stand_in") and "STAND_IN" not in os.environ:
        pytest.skip("it runs only under tests/stand_in/run")
    if item.get_closest_marker("peer_access"):
        if not all(torch.cuda.can_device_access_peer(0, peer) for peer in range(1, torch.cuda.device_count())):
            pytest.skip("these GPUs have no peer access")


def pytest_runtest_teardown(item):
    """An illegal access breaks CUDA for good, and would fail every later test. pytest-xdist replaces the worker."""
    if hasattr(item.config, "workerinput") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


class _Sampling:
    """Every test function still runs, on at least one case."""

    @pytest.hookimpl(trylast=True)  # After -m and -k select.
    def pytest_collection_modifyitems(self, config, items):
        cases = collections.defaultdict(list)
        for item in items:
            if not any(map(item.get_closest_marker, ("every_case", "gpus"))):
                cases[item.nodeid.partition("[")[0]].append(item)
        left_out = set()
        for name, own in cases.items():
            random.Random(f"{config.option.sample_seed} {name}").shuffle(own)
            left_out |= set(own) - set(own[:: config.option.one_in])
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


class _Timeouts:
    """Stands in for pytest-timeout. It exits the process, since nothing can interrupt a blocked CUDA call."""

    def __init__(self, config):
        config.addinivalue_line("markers", "timeout(seconds): replaces the default limit")
        self._stderr = os.dup(2)  # While a test runs, descriptor 2 is captured.

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        mark = item.get_closest_marker("timeout")
        seconds = mark.args[0] if mark else float(item.config.getini("timeout"))
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()


class _Unattended:
    """For a run that may be killed before pytest's summary, and that is judged by its exit status."""

    def __init__(self, config):
        self._config, self._any_passed = config, False
        config.option.no_summary = True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        self._any_passed |= report.passed and report.when == "call"
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_sep("_", report.nodeid)
            terminal.write_line("\n".join(filter(None, [report.longreprtext, report.capstdout, report.capstderr])))
            terminal.flush()

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not self._any_passed:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def sweeps_on_threads(monkeypatch):
    """Threads start at once, where processes take seconds."""
    monkeypatch.setattr("thinreduce.experiments.harness.ranks._each_has_a_device", lambda ranks, device: False)


@pytest.fixture(params=["symmetric_memory", "process_group"])
def transport(request, device):
    if (request.param, device) == ("process_group", "cuda"):
        pytest.skip("NCCL needs a GPU for each rank, so this runs under torchrun instead")
    return request.param
