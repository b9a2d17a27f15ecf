"""Both of Intel's drivers, on the A770 that Intel's own driver simulates. It checks every call, and runs nothing."""

import json
import os
import subprocess
import sys
from ctypes.util import find_library

import pytest

from benchmarks.simulated_card import VARIABLES
from kernels_gpu.drivers.level_zero.loader import has_old_loader, loader_version
from tests.kernels_gpu.simulated_runs import NEW_TOKENS
from tests.support import ROOT, TINY
from tests.support.devices import require

VALIDATION = {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}
# Through a recent loader dpctl would take Level Zero, whose simulated events never end for it.
OPENCL = {"ONEAPI_DEVICE_SELECTOR": "opencl:*"}
DRIVERS = ("level-zero", "sycl")
REFUSAL = "accepts kernels but does not run them. SetCommandStreamReceiver makes Intel's driver only simulate a GPU"


@pytest.fixture
def python(tmp_path):
    """Runs Python with the simulated card, in a folder where Intel's driver may leave files."""
    for library in ("ze_loader", "ze_intel_gpu"):
        if not find_library(library):
            pytest.skip(f"INTEL'S DRIVER NOT TESTED: there is no lib{library}")
    require("sycl:cpu")

    def python(*arguments, variables=OPENCL):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("ONEAPI_", "OCL_ICD_", "UR_"))}
        places = {"PYTHONPATH": str(ROOT), "STRATA_HOME": str(tmp_path)}
        environment = own | VARIABLES | VALIDATION | places | variables
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return python


@pytest.fixture
def findings(python):
    def findings(function, device, **keywords):
        process = python("-m", "tests.kernels_gpu.simulated_runs", function, device, **keywords)
        assert process.returncode == 0 and "warning:" not in process.stderr, process.stderr
        return json.loads(process.stdout)

    return findings


@pytest.mark.parametrize("device", DRIVERS)
def test_the_flagship_starts_and_takes_windows_without_a_fallback(findings, device):
    runs = findings("engines", device)
    for run in runs.values():
        assert run["num_tokens"] == NEW_TOKENS
        assert run["kernels"]["delta_scan"] and run["kernels"]["delta_net"]
    assert all(runs["offloaded"]["experts"]) and runs["offloaded"]["kernels"]["dispatch_staged"]
    assert runs["offloaded"]["captured"] == [device == "level-zero"]
    if device == "level-zero":
        assert all(runs["plainest"]["experts"]) and runs["plainest"]["captured"] == [False]
        assert runs["unified"]["experts"][1:] == [0, 0]


@pytest.mark.parametrize("device", DRIVERS)
def test_the_card_is_discrete_has_a_margin_and_takes_the_largest_allocation(findings, device):
    card = findings("limits", device)
    assert (card["device_id"], card["is_integrated"], card["margin"]) == (0x56A0, False, 1536 * 2**20)
    assert 2**32 - 2**21 < card["largest_allocation"] <= 2**32 - 2**20


def test_the_driver_and_the_validation_layer_would_notice_a_mistake(findings):
    assert findings("mistakes", "level-zero") == {
        "stray_pointer": "ZE_RESULT_ERROR_INVALID_ARGUMENT",
        "null_handle": "ZE_RESULT_ERROR_INVALID_NULL_HANDLE",
    }


@pytest.mark.parametrize("variables", [{}, {"ONEAPI_DEVICE_SELECTOR": "*:gpu"}])
def test_with_an_old_loader_dpctl_keeps_to_opencl(findings, variables):
    if not has_old_loader():
        pytest.skip(f"Level Zero's loader is recent: {loader_version()}")
    assert findings("limits", "sycl", variables=variables)["runtime"].startswith("SYCL on OpenCL")


@pytest.mark.parametrize("device", DRIVERS)
def test_an_engine_refuses_the_card(findings, device):
    assert REFUSAL in findings("refusal", device)


@pytest.mark.parametrize("command", [("run", TINY, "Hello"), ("serve", TINY, "--port", 0)], ids=["run", "serve"])
def test_the_commands_refuse_it_too(python, command):
    process = python("-m", "strata", *command, "--device", "level-zero")
    assert process.returncode == 2 and REFUSAL in " ".join(process.stderr.split()) and not process.stdout
