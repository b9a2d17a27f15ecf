"""What the CUDA driver passes to its library, takes from it and gives back, on a stand-in that can fail."""

import gc
import struct
from dataclasses import replace

import pytest

from kernels_gpu.drivers import DeviceError, NoMemory, open_driver
from kernels_gpu.drivers.base import Buffer
from kernels_gpu.drivers.segment import Progress
from tests.kernels_gpu.echo_kernel import NUM_TRIPLES
from tests.kernels_gpu.test_drivers import copying, echo_launch
from tests.support.fake_cuda import FakeCuda

LAUNCHES = [copying(None, None, 0, "ptx")]


@pytest.fixture
def cuda(monkeypatch):
    library = FakeCuda()
    monkeypatch.setattr("kernels_gpu.drivers.cuda.api.load_library", lambda: library)
    monkeypatch.delenv("STRATA_COPY_ENGINE", raising=False)
    yield library
    assert not library.live and not library.capturing and not any(library.retained.values())


@pytest.mark.parametrize("function", ["cuStreamCreate", "cuMemGetInfo_v2", "cuEventCreate"])
def test_an_opening_that_fails_keeps_nothing(cuda, function):
    cuda.failing = {function}
    with pytest.raises(DeviceError, match=function):
        open_driver("cuda")


@pytest.mark.parametrize(
    "function", ["cuStreamBeginCapture_v2", "cuLaunchKernelEx", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"]
)
def test_a_capture_that_fails_keeps_nothing_and_spares_the_kernels_stream(cuda, function):
    driver = open_driver("cuda")
    plain = driver.segment(LAUNCHES, 0, capture=False)
    before, cuda.failing = dict(cuda.live), {function}
    with pytest.raises(DeviceError):
        driver.segment(LAUNCHES, 0, capture=True)
    assert cuda.live == before
    cuda.failing = set()
    assert plain.launch() and cuda.launches[-1].stream != cuda.last("cuStreamBeginCapture_v2")[0]
    assert driver.segment(LAUNCHES, 0, capture=True).launch() and cuda.last("cuGraphLaunch")[1] in before
    driver.close()


@pytest.mark.parametrize(("other", "retained"), [("cuda:0", {0: 1}), ("cuda:1", {1: 1})])
def test_closing_one_driver_even_twice_leaves_the_other_its_context(cuda, other, retained):
    first, second = open_driver("cuda:0"), open_driver(other)
    for driver in (first, second, first):
        driver.reserve(4096)
        driver.allocate(100)
        driver.allocate(10_000)
    first.close()
    first.close()
    assert +cuda.retained == retained
    second.close()


def test_a_temporary_allocation_lies_outside_the_reserve_and_is_freed(cuda):
    driver = open_driver("cuda")
    driver.reserve(4096)
    before = dict(cuda.live)
    with driver.temporary(100):
        assert len(cuda.live) == len(before) + 1
    assert cuda.live == before and driver.allocated == 0
    driver.close()


@pytest.mark.parametrize(("setting", "is_shared"), [("0", True), ("1", False)])
def test_without_the_copy_engine_copies_join_the_kernels_stream(cuda, monkeypatch, setting, is_shared):
    monkeypatch.setenv("STRATA_COPY_ENGINE", setting)
    driver = open_driver("cuda")
    assert driver.segment(LAUNCHES, 0, capture=False).launch() and driver.copy_queue.start_copy(1, 2, 3, 0)
    driver.raw_copy(1, 2, 3)
    copies = {cuda.last("cuMemcpyHtoDAsync_v2")[3], cuda.last("cuMemcpyAsync")[3]}
    assert (copies == {cuda.launches[-1].stream}) == is_shared
    driver.close()


@pytest.mark.parametrize(
    ("setting", "target", "early"),
    [
        ("", b"sm_90", [0, 1, 1]),
        ("7.5", b"sm_75", [0, 0, 0]),
        ("8.6", b"sm_80", [0, 0, 0]),
        ("12.0", b"sm_90", [0, 1, 1]),
    ],
)
def test_only_a_graph_on_a_recent_card_lets_launches_overlap(cuda, monkeypatch, setting, target, early):
    monkeypatch.setenv("STRATA_CUDA_CAPABILITY", setting)
    driver = open_driver("cuda")
    driver.segment(LAUNCHES * 3, 0, capture=True)
    assert driver.segment(LAUNCHES * 2, 0, capture=False).launch()
    assert [launch.starts_early for launch in cuda.launches] == [*early, 0, 0]
    assert b".target " + target in cuda.last("cuModuleLoadData")[1]
    driver.close()


def test_a_launch_that_needs_an_idle_device_does_not_start_early(cuda):
    (launch,) = LAUNCHES
    driver = open_driver("cuda")
    driver.segment([launch, launch, replace(launch, needs_idle_device=True), launch], 0, capture=True)
    assert [launch.starts_early for launch in cuda.launches] == [0, 1, 0, 1]
    driver.close()


@pytest.mark.parametrize("capture", [False, True])
def test_launches_and_graph_nodes_get_the_bytes_of_their_arguments(cuda, capture):
    pointers = [Buffer(2**40 + 256 * index, 4, on_host=False) for index in range(NUM_TRIPLES)]
    plain = echo_launch("ptx", None, pointers)
    weights = Buffer(2**41, 1000, on_host=False)
    hinted = replace(plain, groups=3, weights=weights, is_concurrent=True, timestamps=Buffer(2**42, 16, on_host=False))
    driver = open_driver("cuda")
    segment = driver.segment([plain, hinted], 0, capture)
    assert cuda.executed == []
    gc.collect()
    assert segment.launch() and segment.launch()

    arguments = [struct.pack("Q", 0)]
    for index, pointer in enumerate(pointers):
        arguments += [struct.pack("i", -index - 1), struct.pack("f", index + 0.5), struct.pack("Q", pointer.address)]
    # 992 bytes are whole units of 16, and three groups cover them with 336 each.
    extras = [[struct.pack("Q", value) for value in values] for values in ([0] * 5, [2**41, 992, 336, 1, 2**42])]
    assert [launch.arguments for launch in cuda.executed] == [arguments + extra for extra in extras] * 2
    shapes = [(launch.kernel, launch.grid, launch.block) for launch in cuda.executed]
    assert shapes == [("echo", (1, 1, 1), (16, 1, 1)), ("echo", (3, 1, 1), (16, 1, 1))] * 2
    assert len(cuda.launches) == (2 if capture else 4)
    driver.close()


def test_a_refused_launch_ends_its_segment_and_names_the_error(cuda):
    driver = open_driver("cuda")
    segment = driver.segment(LAUNCHES * 3, 0, capture=False)
    cuda.failing = {"cuLaunchKernelEx", "cuStreamQuery"}
    assert not segment.launch() and driver.describe_error(segment.error) == "CUDA error 999"
    assert [name for name, _ in cuda.calls].count("cuLaunchKernelEx") == 1
    assert segment.progress() == Progress.FAILED
    cuda.failing = set()
    assert segment.launch() and segment.progress() == Progress.FINISHED
    driver.close()


def test_ram_that_cannot_be_locked_is_given_back_and_the_driver_goes_on(cuda):
    filled = []

    def fill(memory):
        memory.fill(1)
        filled.append(memory)

    driver = open_driver("cuda")
    cuda.failing = {"cuMemHostRegister_v2", "cuMemHostAlloc"}
    with pytest.raises(NoMemory, match="1,048,576 bytes of locked RAM"):
        driver.allocate_pinned(2**20, fill)
    assert not filled[0].any()  # Pages that the system has taken back read as zeros.
    with pytest.raises(NoMemory, match="locked RAM"):
        driver.allocate(100, on_host=True)
    cuda.failing = set()
    assert driver.view(driver.allocate_pinned(100, fill)).all()
    driver.close()
    assert [name for name, _ in cuda.calls].count("cuMemHostUnregister") == 1


def test_an_unknown_capability_is_refused(cuda, monkeypatch):
    monkeypatch.setenv("STRATA_CUDA_CAPABILITY", "ampere")
    with pytest.raises(DeviceError, match=r"one of 7\.5, 8\.0, 8\.6, 8\.9, 9\.0, 12\.0"):
        open_driver("cuda")
