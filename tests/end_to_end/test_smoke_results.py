"""The deadlines and the table of the smoke tests, with checks that misbehave on purpose."""

import argparse
import sys
import types

import pytest

from meshlm.end_to_end import gpu_checks, results, smoke
from meshlm.end_to_end.pod import Pod
from meshlm.kernels.gpu import Gpu

WORKER = """
import os, sys, time
from end_to_end.results import Check, work
checks = [
    Check("right", lambda: (print("noise", end=""), (True, "off by 0"))[1]),
    Check("hangs", lambda: time.sleep(60), optional=True),
    Check("raises", lambda: 1 / 0, optional=True),
    Check("crashes", lambda: os._exit(7)),
    Check("wrong", lambda: (False, "off by 1")),
    Check("last", lambda: (True, "")),
]
work(checks, int(sys.argv[1].removeprefix("--first=")))
"""


def test_each_check_has_a_deadline_and_the_next_one_runs_whatever_became_of_it():
    found = results.supervise([sys.executable, "-Sc", WORKER], seconds=3)
    assert [each.outcome for each in found] == ["ok", "TIMED OUT", "FAILED", "FAILED", "FAILED", "ok"]
    lines = results.table(found).splitlines()
    assert lines[2].split() == ["hangs", "TIMED", "OUT", "(optional)", "3.0"]
    assert "ZeroDivisionError" in lines[3] and "status 7" in lines[4] and "off by 1" in lines[5]


def test_a_worker_that_cannot_start_is_one_failure():
    (found,) = results.supervise([sys.executable, "-Sc", "raise SystemExit(3)"], seconds=30)
    assert (found.name, found.outcome, found.optional) == ("start", "FAILED", False)


def test_the_gpu_smoke_test_goes_on_after_an_optional_kernel_only(monkeypatch):
    checks = {check.name: check for check in gpu_checks.all_checks(Gpu("sm_90"))}

    def go_on_after(name):
        failure = results.Result(name, "FAILED", optional=checks[name].optional)
        monkeypatch.setattr(gpu_checks, "run_all", lambda *_: [failure])
        scripts = types.SimpleNamespace(devices=smoke.Devices("gpu", 1, 1, 0, ""), environment={}, results=[])
        smoke.check_kernels(scripts, argparse.Namespace(check_seconds=1))
        return scripts.results == [failure]

    assert go_on_after("cuDNN, causal=True, in bfloat16") and go_on_after("nf4, in bfloat16")
    with pytest.raises(SystemExit, match="need these kernels: flash, causal"):
        go_on_after("flash, causal, in bfloat16")


def test_hosts_that_do_not_share_their_folder_are_told_so(tmp_path):
    with pytest.raises(SystemExit, match="do not share"):
        Pod(tmp_path, index=0, count=2, timeout=0.01).check_sharing()
