import getpass
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.commands import ROOT, wait_for
from tokenloom.cli.selftest import Part, supervisor
from tokenloom.cli.selftest.privacy import Scrubber
from tokenloom.cli.selftest.report import Report
from tokenloom.config import EngineConfig

FAULTY = "tests.cli.selftest.faulty"


@pytest.fixture
def temporary(monkeypatch, tmp_path):
    (folder := tmp_path / "Jo Doe's files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def run(monkeypatch, tmp_path, temporary):
    def run(*parts, seconds=200, parallel=False, device="cpu"):
        monkeypatch.setenv("PARTS", ",".join(parts))
        report = Report("A test", tmp_path / "report.md")
        supervisor.supervise(
            FAULTY, dict.fromkeys(parts, Part("", parallel)), EngineConfig(device=device), seconds, report
        )
        report.finish()
        assert not [*temporary.iterdir()]
        return report, [each for found in report.parts.values() for each in found], report_text(tmp_path)

    return run


def report_text(folder):
    return (folder / "report.md").read_text()


def all_ended(pids):
    def ended(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        return True

    return wait_for(lambda: all(map(ended, pids)), seconds=20)


def test_it_goes_on_past_an_error_a_crash_an_exit_and_a_lost_card(run):
    report, found, text = run("passes raises passes2 loses passes3", "crashes exits passes")
    assert [(each.name, each.summary) for each in found if each.status == "failed"] == [
        ("raises", "ValueError: a wrong value"),
        ("loses", "RuntimeError: an illegal memory access"),
        ("crashes", "crashed: Segmentation fault"),
        ("exits", "exited with code 3"),
    ]
    first, after_error, after_loss, last = (each.summary for each in found if each.name == "passes")
    assert first == after_error and len({first, after_loss, last}) == 3
    assert not report.passed and "4 failed, 5 passed" in text
    assert "its last words" in text and " in crashes" in text


@pytest.fixture
def later(monkeypatch):
    """Move the supervisor's clock on when it hears of a finding, so that no test waits for a deadline."""
    skipped, add = [], Report.add
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped), sleep=time.sleep)
    monkeypatch.setattr(supervisor, "time", clock)

    def after(name, seconds):
        def adding(report, part, finding):
            skipped.append(seconds * (finding.name == name))
            add(report, part, finding)

        monkeypatch.setattr(Report, "add", adding)

    return after


def test_a_hang_is_stopped_with_its_children_and_shows_where_it_was(run, later):
    later("family", 101)
    _, (family, hang, after), _ = run("hangs passes", seconds=200)
    assert hang.status == "failed" and "stopped after" in hang.summary and " in hangs" in hang.details
    assert after.status == "passed" and all_ended(family.summary.split())


def test_a_part_that_runs_out_of_time_names_what_is_left_and_spares_the_next(run, later):
    later("family", 101)
    report, found, _ = run("hangs passes2", "passes", seconds=200)
    assert [(each.name, each.status) for each in found[2:]] == [("passes2", "not run"), ("passes", "passed")]
    assert not report.passed


def test_checks_of_a_parallel_part_run_side_by_side(run, monkeypatch, tmp_path):
    (tmp_path / "meeting").mkdir()
    monkeypatch.setenv("MEETING", str(tmp_path / "meeting"))
    report, found, text = run("meets meets2", parallel=True)
    assert len(found) == 2 and report.passed and "Passed after" in text


def test_a_failed_start_still_gives_a_report(run):
    report, found, text = run("passes", device="cuda")
    assert [each.status for each in found] == ["failed", "not run"] and not report.passed
    assert "no driver" in text and "| packages | tokenloom " in text


def test_checks_get_no_settings_or_network_and_the_report_no_secrets(run, monkeypatch, capsys):
    monkeypatch.setenv("TOKENLOOM_API_KEY", "a-key-of-ours")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    _, (told, crash), text = run("tells")
    assert "HF_HUB_OFFLINE" in told.summary and "TOKENLOOM" not in told.summary
    assert crash.details.startswith("<secret> <path> <path>\n")
    for private in ("hf_abc", "Doe", str(ROOT), sys.prefix):
        assert private not in text + capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_its_report_and_nothing_else(number, tmp_path, temporary):
    program = f"""
import signal, sys, pathlib
from tokenloom.cli.selftest import Part, report, supervisor
signal.signal(signal.SIGINT, signal.default_int_handler)
written = report.Report("", pathlib.Path(sys.argv[1]))
supervisor.supervise({FAULTY!r}, {{"waits": Part("")}}, supervisor.EngineConfig(), 100, written)
"""
    environment = os.environ | {"PARTS": "waits", "TMPDIR": str(temporary)}
    command = [sys.executable, "-c", program, tmp_path / "report.md"]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True) as process:
        family = process.stderr.readline().split()[-2:]
        process.send_signal(number)
        process.communicate(timeout=60)
    assert all_ended(family) and not [*temporary.iterdir()]
    assert "Unfinished" in report_text(tmp_path) and "| family | passed |" in report_text(tmp_path)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f'File "{os.path.dirname(psutil.__file__)}/a.py", line 3', 'File "psutil/a.py", line 3'),
        (f'File "{ROOT}/tokenloom/host.py"', 'File "tokenloom/host.py"'),
        ("No such file: '/usr/acme corp/next launch/x.so'", "No such file: '<path>'"),
        ("gcc -I{home}/include -L{home} {home}/.triton/a.c", "gcc -I<path> -L<path> <path>"),
        ("see file://{home}/notes and /etc/acme.conf.", "see file://<path> and <path>"),
        ("jdoe@lab-7 on lab-7.acme.example", "<name>@<name> on <name>"),
        ("keys first-secret and second-secret", "keys <secret> and <secret>"),
        ("on GPU-8a1f3c2e-1111-2222-3333-0123456789ab", "on <card>"),
        ("/v1/completions answered 500 at 3.5 GB/s, false", "/v1/completions answered 500 at 3.5 GB/s, false"),
    ],
)
def test_what_names_a_person_or_a_machine_is_taken_out(text, left, monkeypatch, temporary):
    monkeypatch.setenv("HOME", str(temporary))
    monkeypatch.setenv("TOKENLOOM_API_KEY", "first-secret, second-secret")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-7.acme.example")
    assert Scrubber()(text.format(home=temporary)) == left
