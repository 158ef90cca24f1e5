"""The launcher, against a stand-in gcloud whose workers are local folders. It really runs what it is sent."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "end_to_end" / "launch.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' scripts need flock and setsid")

# In bash, since a launch calls it dozens of times. Files in $CLOUD hold its state, and the faults that a test asks for.
GCLOUD = r"""#!/bin/bash
cd "$CLOUD"
(flock 1; printf '%s\0' "$@"; printf '\1') >> calls
for word; do case $word in --worker=*) workers=${word#*=};; --command=*) command=${word#*=};; esac; done
[ "$workers" = all ] && workers="0 1"
listed() { if [ -e request ]; then echo "[{\"name\": \"projects/p/x/pod\", \"state\": $1}]"; else echo []; fi; }
case "$3 $4" in
  "queued-resources list")
    listed "{\"state\": \"$(cat request 2> /dev/null)\"}"
    if grep -qs WAITING request; then cat outcome > request; fi;;
  "tpu-vm list")
    listed "\"$(cat node)\""
    # A state with a countdown passes after so many looks.
    if [ -s countdown ]; then truncate -s -1 countdown; [ -s countdown ] || echo READY > node; fi;;
  "queued-resources create")
    [ -e request ] && exit 1
    echo WAITING_FOR_RESOURCES > request; echo READY > node; mkdir 0 1;;
  "queued-resources delete") rm request && rm -r 0 1;;
  "tpu-vm scp")
    to=${*: -2:1}
    for worker in $workers; do cp "${@: -3:1}" "$worker/${to#pod:}" || exit; done
    stat -c "%a ${to#pod:}" "0/${to#pod:}" >> modes;;
  "tpu-vm ssh")
    grep -qs ACTIVE request && grep -qs READY node || exit 255
    status=0
    for worker in $workers; do
      (cd "$worker"; env -i PATH="$PATH" CLOUD="$CLOUD" HOME="$PWD" HOSTNAME=w$worker sh -c "$command") || status=$?
    done
    # The connection drops after every other command has run.
    if [ -e flaky ]; then if [ -e dropped ]; then rm dropped; else touch dropped; exit 255; fi; fi
    exit $status;;
  *) exit 2;;
esac
"""
# The workers' python3, which makes itself their uv and jupyter too. It installs nothing.
TOOL = r"""#!/bin/bash
echo "$HOSTNAME ${0##*/} $*" >> "$CLOUD/tools"
[ -e "$CLOUD/no_index" ] && echo "no index" >&2 && exit 1
case ${0##*/} in
  python3) mkdir -p tools/bin; cp "$0" tools/bin/uv;;
  uv) mkdir -p venv/bin; cp "$0" venv/bin/jupyter;;
esac
"""


class Cloud:
    def __init__(self, folder):
        self.folder, checkout, programs = folder, folder / "check out", folder / "bin"
        checkout.mkdir()
        programs.mkdir()
        for name, text in (("gcloud", GCLOUD), ("python3", TOOL)):
            (programs / name).write_text(text)
            (programs / name).chmod(0o755)
        for name, text in {"requirements.txt": "jax", ".gitignore": "secret", "secret": "", "new file": ""}.items():
            (checkout / name).write_text(text)
        subprocess.run(["git", "init", "-q", checkout], check=True)
        (folder / "outcome").write_text("ACTIVE")
        self.environment = {"PATH": f"{programs}:/usr/bin:/bin", "CLOUD": str(folder), "HOME": str(folder)}
        assert shutil.which("gcloud", path=self.environment["PATH"]) == str(programs / "gcloud")
        self.flags = ["--name=pod", "--zone=z", "--poll_seconds=0.01", f"--checkout={checkout}"]

    def start(self, action, *arguments):
        command = [sys.executable, "-S", LAUNCH, action, *self.flags, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=self.environment, text=True, **pipes)

    def launch(self, *arguments, status=0):
        return finish(self.start(*arguments), status)

    def run(self, script, *flags, status=0):
        return self.launch(*job(script, *flags), status=status)

    def calls(self, verb):
        calls = [call.split("\0")[:-1] for call in self.read("calls").split("\1")[:-1]]
        return [call for call in calls if call[3] == verb]

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def starts(self):
        return sorted(self.read("starts").split())

    def wait_for_starts(self):
        deadline = time.monotonic() + 20
        while len(self.starts()) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def job(script, *flags):
    return "run", "--type=v5e-16", *flags, "--", "bash", "-c", f'echo $HOSTNAME >> "$CLOUD/starts"; {script}'


def finish(process, status):
    try:
        output = process.communicate(timeout=30)[0]
    finally:
        process.kill()
    assert process.returncode == status and "Traceback" not in output, output
    return output


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


def test_a_run_creates_installs_and_hands_on_its_words_as_they_are(cloud):
    words = ["two words", "it's", '"$HOME"', "$(touch made)", "a;b", "*", "", "--zone=x", "--", "line\nbreak", "é\\"]
    command = [sys.executable, "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))", *words]
    output = cloud.launch("run", "--type=v5e-16", "--spot", "--project=p", "--create_flag=--network=n", "--", *command)
    assert output.count(json.dumps(words)) == 1 and "gs://" in output and "billed" in output
    assert cloud.read("1/.meshlm/log").strip() == json.dumps(words)
    assert [" ".join(call) for call in cloud.calls("create")] == [
        "compute tpus queued-resources create --zone=z --project=p --quiet pod --node-id=pod"
        " --accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite --spot --network=n"
    ]
    copied = {file.name for file in (cloud.folder / "1/meshlm").iterdir()}
    assert copied == {"requirements.txt", ".gitignore", "new file"}

    assert "new file" in cloud.launch("run", "--", "ls")  # on the same TPU, with nothing to install
    assert len(cloud.calls("create")) == 1 and cloud.read("tools").count("requirements.txt jax[tpu]") == 2
    cloud.launch("delete")
    assert not cloud.read("request")


@pytest.mark.parametrize(
    ("fault", "creations"),
    [
        ('echo SUSPENDED > "$CLOUD/request"; exit 143', 2),
        ('echo PREEMPTED > "$CLOUD/node"; exit 1', 2),
        ('echo UNKNOWN > "$CLOUD/node"; exit 1', 2),  # after a repair that failed
        ('printf 12345678 > "$CLOUD/countdown"; echo REPAIRING > "$CLOUD/node"; exit 1', 1),
        ("exit 143", 1),
        ("kill -KILL 0", 1),  # the job's own process group, as in a reboot
    ],
)
def test_an_interrupted_job_runs_again(cloud, fault, creations):
    output = cloud.run(f'if [ $HOSTNAME = w1 ] && mkdir "$CLOUD/once"; then {fault}; fi')
    assert "Restart 1 of" in output and cloud.starts() == ["w0", "w0", "w1", "w1"]
    assert len(cloud.calls("create")) == creations and cloud.read("tools").count("requirements.txt") == 2 * creations


def test_a_tpu_that_somebody_stopped_is_not_replaced(cloud):
    assert "is STOPPED. Start it" in cloud.run('echo STOPPED > "$CLOUD/node"', status=1)
    assert not cloud.calls("delete")


def test_secrets_reach_the_job_after_a_preemption_too_and_no_command_line_or_log(cloud):
    secrets = {"HF_TOKEN": "hf_made_up_for_this_test", "MY_KEY": "made_up_for_this_test's\n$(touch made) é\\"}
    cloud.environment |= secrets | {"UNNAMED": "stays here"}
    record = 'printf "%s|%s|%s" "$HF_TOKEN" "$MY_KEY" "$UNNAMED" > "$CLOUD/seen_$HOSTNAME"'
    preempt = 'if [ $HOSTNAME = w1 ] && mkdir "$CLOUD/once"; then echo PREEMPTED > "$CLOUD/node"; exit 1; fi'
    output = cloud.run(f"{preempt}; {record}", "--secret=MY_KEY")
    assert cloud.read("seen_w0") == cloud.read("seen_w1") == "|".join([*secrets.values(), ""])
    assert "Handing on HF_TOKEN, MY_KEY." in output and cloud.read("modes").count("600 .meshlm/secrets") == 2
    files = [file for file in cloud.folder.rglob("*") if file.is_file() and not file.name.startswith("seen_")]
    assert "made_up" not in output and not [file for file in files if b"made_up" in file.read_bytes()]


@pytest.mark.parametrize(
    ("flag", "script", "status", "message"),
    [
        ("--secret=KEY=hf_made_up", "true", 2, "only a variable's name"),
        ("--secret=hf_made_up", "true", 1, "names no variable"),
        ("--spot", "HF_TOKEN=hf_made_up true", 1, "holds the value of HF_TOKEN"),
    ],
)
def test_a_secret_in_the_wrong_place_is_refused_and_not_repeated(cloud, flag, script, status, message):
    cloud.environment["HF_TOKEN"] = "hf_made_up"
    output = cloud.run(script, flag, status=status)
    assert message in output and "made_up" not in output and not cloud.read("calls")


def test_restarts_have_a_limit(cloud):
    assert "Giving up after 1" in cloud.run("exit 143", "--max_restarts=1", status=1)
    assert len(cloud.starts()) == 4


@pytest.mark.parametrize("status", [3, 255])  # the second is also ssh's own
def test_a_failure_is_shown_stops_the_other_workers_and_is_not_repeated(cloud, status):
    output = cloud.run(f"[ $HOSTNAME = w0 ] && exec sleep 20; echo bad' 'row; exit {status}", status=status)
    assert f"w1 exited with {status}:\nbad row" in output and cloud.starts() == ["w0", "w1"]
    assert cloud.read("0/.meshlm/exit") == "143\n"


def test_dropped_connections_start_no_second_copy(cloud):
    (cloud.folder / "flaky").touch()
    output = cloud.run("echo $((40 + 2))nd; sleep 0.3; echo $((40 + 3))rd")
    assert cloud.starts() == ["w0", "w1"] and output.count("42nd") == output.count("43rd") == 1


def test_a_job_outlives_its_launcher_and_can_be_followed_and_stopped(cloud):
    with cloud.start(*job("sleep 20")) as first:
        try:
            cloud.wait_for_starts()
        finally:
            first.kill()
    assert "Another job is running" in cloud.run("true", status=1)
    second = cloud.start(*job("sleep 20"))
    assert "running already" in second.stdout.readline()
    cloud.launch("stop")
    assert "ended with `stop`" in finish(second, 1)
    assert cloud.starts() == ["w0", "w1"] and len(cloud.calls("scp")) == 1


def test_a_tpu_that_somebody_deleted_is_not_created_again(cloud):
    assert "has been deleted" in cloud.run('[ $HOSTNAME = w0 ] || rm "$CLOUD/request"', status=1)
    assert len(cloud.calls("create")) == 1


@pytest.mark.parametrize(("file", "message"), [("outcome", "request for pod failed"), ("no_index", "not install")])
def test_a_failed_request_or_installation_ends_the_launch(cloud, file, message):
    (cloud.folder / file).write_text("FAILED")
    assert message in cloud.run("true", status=1)
    assert len(cloud.calls("create")) == 1 and not cloud.starts()


def test_jupyter_and_its_tunnel_stay_on_loopback(cloud):
    cloud.launch("jupyter", "--type=v4-8", "--port=9999")
    call = cloud.calls("ssh")[-1]
    assert "--worker=0" in call and call[-2:] == ["-L", "127.0.0.1:9999:127.0.0.1:9999"]
    assert "w0 jupyter lab --no-browser --ip=127.0.0.1 --port=9999" in cloud.read("tools")


def test_a_dry_run_prints_commands_and_calls_nothing(cloud):
    words = shlex.split(cloud.launch("run", "--type=v6e-8", "--dry_run", "--", "python", "train.py"))
    verbs = [words[at + 4] for at, word in enumerate(words) if word == "gcloud"]
    assert verbs == ["list", "create", "ssh", "scp", "ssh", "ssh", "ssh", "ssh"]
    assert "--runtime-version=v2-alpha-tpuv6e" in words and not cloud.read("calls")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["create"], 1, "give --type"),
        (["create", "--type=tpu7x-8"], 1, "give --runtime"),
        (["create", "--name=My TPU"], 2, "lower-case"),
        (["run", "--type=v4-8"], 2, "takes a command"),
    ],
)
def test_a_mistake_creates_nothing(cloud, arguments, status, message):
    assert message in cloud.launch(*arguments, status=status) and not cloud.calls("create")
