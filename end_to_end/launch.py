"""Runs a command on every worker of a Cloud TPU, and again after a preemption. Needs only Python, git and gcloud.

python -m end_to_end.launch run     --name=NAME --zone=ZONE [--type=v6e-8] [--spot] -- python train.py ...
python -m end_to_end.launch create  --name=NAME --zone=ZONE [--type=v6e-8] [--spot]
python -m end_to_end.launch jupyter --name=NAME --zone=ZONE [--type=v6e-8] [--port=8888]
python -m end_to_end.launch stop    --name=NAME --zone=ZONE
python -m end_to_end.launch delete  --name=NAME --zone=ZONE

The first three create the TPU if there is none, copy this checkout to ~/meshlm and install its requirements.
`run` and `jupyter` hand on HF_TOKEN and WANDB_API_KEY where they are set, and each variable named by --secret=NAME.
"""

import argparse
import base64
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# From https://cloud.google.com/tpu/docs/runtimes, by the first part of the accelerator type.
RUNTIMES = {
    **dict.fromkeys(("v2", "v3", "v4"), "tpu-ubuntu2204-base"),
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
TERMINATED = "143"  # how train.py exits after SIGTERM, once it has saved
SSH_FAILED = 255
TRIES = 5  # of a call that the network may have broken
USUAL_SECRETS = ("HF_TOKEN", "WANDB_API_KEY")
# The Cloud TPU API's states of a node. Any other but READY is waited out, such as REPAIRING, RESTARTING or REIMAGING.
LOST_STATES = ("PREEMPTED", "TERMINATED", "DELETING", "UNKNOWN")  # the last follows a repair that failed
STOPPED_STATES = ("STOPPING", "STOPPED")

# These run on the workers, in ~/.meshlm, and get the user's text as arguments only. gcloud itself repeats a command
# whose connection dropped, so each is safe to run twice. Every process of a job inherits its hold on `lock`.
BUSY = """
if flock -n lock true; then echo meshlm:idle
elif [ "$(cat command)" = "$1" ]; then echo meshlm:same
else echo meshlm:other; fi
"""
INSTALL = """
set -e
exec 8> install.lock; flock 8
chmod 700 .; rm -f secrets  # a launch that was cut short may have left them
mkdir -p ~/meshlm; tar -xzf ~/meshlm.tar.gz -C ~/meshlm
cmp -s ~/meshlm/requirements.txt installed && exit
[ -x tools/bin/uv ] || python3 -m pip install --quiet --target tools uv  # the images have Python 3.10, which is too old
[ -d venv ] || tools/bin/uv venv --quiet --seed --python 3.12 venv
tools/bin/uv pip install --quiet --python venv/bin/python -r ~/meshlm/requirements.txt "jax[tpu]"
cp ~/meshlm/requirements.txt installed
"""
START = """
[ "$(cat id 2> /dev/null)" = "$1" ] && exit
exec 9> lock; flock -w 2 9 || { echo "Another job is running on $HOSTNAME." >&2; exit 1; }
trap "" HUP
rm -f exit stopped; echo "$1" > id; printf %s "$2" > command; shift 2
if [ -e secrets ]; then . ./secrets; rm secrets; fi
export PATH=~/.meshlm/venv/bin:$PATH PYTHONUNBUFFERED=1
job='echo $$ > pid; trap : TERM; (cd ~/meshlm && exec -- "$@"); echo $? > exit.new; mv exit.new exit'
setsid bash -c "$job" job "$@" < /dev/null > log 2>&1 &
"""
STATUS = """
if flock -n lock true; then state=lost; else state=running; fi
[ -e exit ] && state=$(cat exit)
[ -e stopped ] && state=stopped
echo "meshlm:$state"
"""
LOG = 'echo "meshlm:$(tail -c +"$1" log 2> /dev/null | base64 -w 0)"'
FAILURES = '[ -e exit ] && [ "$(cat exit)" != 0 ] && echo "--- $HOSTNAME exited with $(cat exit):" && tail -n 20 log; :'
STOP = """
flock -w "$1" lock true && exit
touch stopped; kill -TERM -- "-$(cat pid)"
flock -w 300 lock true && exit  # time to save
kill -KILL -- "-$(cat pid)"; flock -w 30 lock true
"""
JUPYTER = """
set -e
tools/bin/uv pip install --quiet --python venv/bin/python jupyterlab
if [ -e secrets ]; then . ./secrets; rm secrets; fi
export PATH=~/.meshlm/venv/bin:$PATH; cd ~/meshlm
exec jupyter lab --no-browser --ip=127.0.0.1 --port="$1" --ServerApp.port_retries=0
"""


class LaunchError(Exception):
    """Ends the launcher with a message."""


class JobInterrupted(LaunchError):
    """The job lost its machine, or was told to leave it. Running it again may succeed."""


class Tpu:
    """A queued resource and its one node, which share a name. Unlike a bare node, such a request waits for capacity."""

    def __init__(self, options: argparse.Namespace, secrets: dict[str, str]):
        self.options = options
        self.name = options.name
        self.secrets = secrets

    def gcloud(self, *arguments: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
        """Runs `gcloud compute tpus` with these arguments, of which the first two are the kind and the verb."""
        place = [f"--zone={self.options.zone}"]
        place += [f"--project={self.options.project}"] if self.options.project else []
        command = ["gcloud", "compute", "tpus", *arguments[:2], *place, "--quiet", *arguments[2:]]
        if self.options.dry_run:
            print(shown(command))
            return subprocess.CompletedProcess(command, 0, "", "")
        return subprocess.run(command, capture_output=capture, text=True, errors="replace")

    def _find(self, kind: str) -> dict[str, Any] | None:
        """Returns gcloud's record of this TPU's request or node, or None if there is none.

        It lists all TPUs, because `describe` fails alike for a TPU that is gone and a network that is down.
        """
        for _ in range(TRIES):
            result = self.gcloud(kind, "list", "--format=json", capture=True)
            if not result.returncode:
                found = [item for item in json.loads(result.stdout or "[]") if item["name"].split("/")[-1] == self.name]
                return found[0] if found else None
            self.pause()
        raise LaunchError(f"gcloud cannot list the TPUs of {self.options.zone}:\n{result.stderr.strip()}")

    def state(self) -> str:
        """Returns ACTIVE for a TPU that can be used, ABSENT, or else the state of the request or of its node."""
        request = self._find("queued-resources")
        if request is None:
            return "ABSENT"
        if request["state"]["state"] != "ACTIVE":
            return request["state"]["state"]
        node = self._find("tpu-vm")
        if node is None:
            return "PREEMPTED"
        state = node.get("state", "STATE_UNSPECIFIED")
        if state in LOST_STATES:  # the node shows this before the request does
            return "BEYOND_REPAIR" if state == "UNKNOWN" else "PREEMPTED"
        if state in STOPPED_STATES:  # somebody meant this, and replacing it would erase its disk
            raise LaunchError(f"The TPU {self.name} is {state}. Start it again with gcloud, or `delete` it.")
        if state == "READY":
            return "UNDER_MAINTENANCE" if node.get("health") == "UNHEALTHY_MAINTENANCE" else "ACTIVE"
        return state

    def check_alive(self) -> None:
        """Raises `JobInterrupted` if the TPU was lost, and `LaunchError` if somebody has deleted it."""
        if self.options.dry_run or (state := self.state()) == "ACTIVE":
            return
        if state in ("ABSENT", "DELETING"):  # a preemption leaves the request, so somebody meant this
            raise LaunchError(f"The TPU {self.name} has been deleted.")
        raise JobInterrupted(f"The TPU {self.name} is {state}.")

    def pause(self) -> None:
        time.sleep(self.options.poll_seconds)

    def ensure(self) -> None:
        """Waits until the TPU is up. It creates one if there is none, and replaces one that was preempted."""
        before, created = "", 0
        while (state := self.state()) != "ACTIVE":
            if state != before:
                say(f"The TPU {self.name} is {state}.")
            before = state
            if state == "FAILED" and created:
                details = (self._find("queued-resources") or {}).get("state")
                raise LaunchError(f"The request for {self.name} failed: {json.dumps(details)}")
            if state in ("ABSENT", "FAILED", "PREEMPTED", "SUSPENDED", "BEYOND_REPAIR"):
                if created > self.options.max_restarts:
                    raise LaunchError(f"The TPU {self.name} was lost {created} time(s) before it came up.")
                flags = creation_flags(self.options)  # first, so that nothing is deleted that cannot be replaced
                if state != "ABSENT":
                    self.delete()
                self._must("queued-resources", "create", self.name, f"--node-id={self.name}", *flags)
                created += 1
                if self.options.dry_run:
                    return
            self.pause()

    def delete(self) -> None:
        self._must("queued-resources", "delete", self.name, "--force")

    def _must(self, *arguments: str) -> None:
        if self.gcloud(*arguments).returncode:
            raise LaunchError(f"gcloud could not {arguments[1]} {self.name}. Its message is above.")

    def reach(self, what: str, *arguments: str, capture: bool = False) -> str:
        """Makes an ssh or scp call and returns its output. It tries again while only the connection fails."""
        for _ in range(TRIES):
            result = self.gcloud("tpu-vm", *arguments, capture=capture)
            if not result.returncode:
                return result.stdout or ""
            self.pause()
            self.check_alive()
            if result.returncode != SSH_FAILED and not capture and arguments[0] == "ssh":
                break  # the script itself failed; a query can only fail by its connection
        message = f"Could not {what} on {self.name}: gcloud exited with {result.returncode}."
        raise LaunchError(f"{message}\n{result.stderr or ''}".strip())

    def do(self, what: str, script: str, *arguments: str) -> None:
        """Runs a script on every worker. `what` says what it does, for an error message."""
        self.reach(what, "ssh", self.name, "--worker=all", remote(script, *arguments))

    def ask(self, script: str, *arguments: str, worker: str = "all") -> list[str]:
        """Runs a script and returns the workers' answers, which a prefix tells from whatever else a login prints."""
        what = "look at the job (which is left as it is)"
        command = remote(script, *arguments)
        output = self.reach(what, "ssh", self.name, f"--worker={worker}", command, capture=True)
        answers = re.findall(r"meshlm:(\S*)", output)
        if not answers and not self.options.dry_run:
            raise LaunchError(f"The workers of {self.name} gave no answer, but: {output!r}")
        return answers


def remote(script: str, *arguments: str) -> str:
    """Returns the flag with which gcloud's ssh runs the script in a worker's ~/.meshlm."""
    script = f"mkdir -p ~/.meshlm && cd ~/.meshlm || exit\n{script.strip()}"
    return "--command=" + shlex.join(["bash", "-c", script, "meshlm", *arguments])


def creation_flags(options: argparse.Namespace) -> list[str]:
    if not options.type:
        raise LaunchError(f"There is no working TPU {options.name} in {options.zone}. To create it, give --type=v6e-8.")
    kind = re.sub("^v5e-", "v5litepod-", options.type)  # --plan's name for it, and gcloud's
    runtime = options.runtime or RUNTIMES.get(kind.partition("-")[0])
    if not runtime:
        known = ", ".join(["v5e", *RUNTIMES])
        raise LaunchError(f"--type is {options.type!r}. Use GENERATION-SIZE with one of {known}, or give --runtime.")
    spot = ["--spot"] if options.spot else []
    return [f"--accelerator-type={kind}", f"--runtime-version={runtime}", *spot, *options.create_flag]


def pack(checkout: Path, archive: Path) -> None:
    """Archives the files that git does not ignore, as they are now. Every restart gets this same copy."""
    command = ["git", "-C", str(checkout), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, capture_output=True)
    if listed.returncode or not (checkout / "requirements.txt").is_file():
        raise LaunchError(f"{checkout} is not a git checkout with a requirements.txt. Name one with --checkout.")
    with tarfile.open(archive, "w:gz") as tar:
        for name in os.fsdecode(listed.stdout).split("\0"):
            if name and os.path.lexists(checkout / name):  # git also lists what has been deleted
                tar.add(checkout / name, name, recursive=False)


def shown(command: list[str]) -> str:
    """Returns the command for the log, without the query and the password of any link."""
    return re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?'\"]*)[^\s'\"]*", r"\1\2", shlex.join(command))


def digest(command: list[str]) -> str:
    """Returns what the workers keep to recognise the command, which may hold a signed link."""
    return hashlib.sha256(shlex.join(command).encode()).hexdigest()


def read_secrets(names: list[str], command: list[str]) -> dict[str, str]:
    """Returns the variables to hand on: those in `names`, and the usual ones that are set."""
    if missing := [name for name in names if not os.environ.get(name)]:
        # It is not repeated here, because the mistake may be a value in the place of a name.
        raise LaunchError(f"--secret number {names.index(missing[0]) + 1} names no variable that is exported here.")
    secrets = {name: os.environ[name] for name in (*USUAL_SECRETS, *names) if os.environ.get(name)}
    for name, value in secrets.items():
        if len(value) >= 8 and any(value in word for word in command):  # a shorter one could be there by chance
            raise LaunchError(
                f"The command holds the value of {name}, which would show in logs and in lists of processes. Take it"
                " out: the job gets that variable in its environment."
            )
    return secrets


def send_secrets(tpu: Tpu, worker: str = "all") -> None:
    """Copies the secrets to the workers in a file that only its owner can read, since any user can see a command.

    The script that starts the job reads the file and deletes it.
    """
    if not tpu.secrets:
        return
    say(f"Handing on {', '.join(tpu.secrets)}.")
    with tempfile.NamedTemporaryFile(prefix="meshlm-secrets-") as file:  # with mode 0600, which scp keeps
        file.write(os.fsencode("".join(f"export {name}={shlex.quote(value)}\n" for name, value in tpu.secrets.items())))
        file.flush()
        tpu.reach("copy the secrets", "scp", file.name, f"{tpu.name}:.meshlm/secrets", f"--worker={worker}")


def prepare(tpu: Tpu, archive: Path, command: list[str]) -> bool:
    """Returns True if the TPU is running `command` already. Otherwise it gets the TPU ready, and returns False."""
    tpu.ensure()
    busy = set(tpu.ask(BUSY, digest(command)))
    if "other" in busy:  # the copy would change its code under it
        raise LaunchError(f"Another job is running on {tpu.name}. Wait for it, or end it with `stop`.")
    if "same" in busy:
        say("This command is running already. Following it.")
        return True
    say("Copying the checkout and installing.")
    tpu.reach("copy the checkout", "scp", str(archive), f"{tpu.name}:meshlm.tar.gz", "--worker=all")
    tpu.do("install", INSTALL)
    return False


def follow(tpu: Tpu) -> set[str]:
    """Shows worker 0's output until all workers have ended well or one has not. Returns their states."""
    shown = 0
    while True:
        states = set(tpu.ask(STATUS))
        for text in tpu.ask(LOG, str(shown + 1), worker="0")[-1:]:  # a repeated call answers twice
            shown += sys.stdout.buffer.write(base64.b64decode(text))
            sys.stdout.flush()
        if "running" not in states or states - {"running", "0"}:
            return states - {"running", "0"}
        tpu.pause()


def attempt(tpu: Tpu, archive: Path, command: list[str]) -> int:
    """Runs the command once, and returns its exit status. It raises `JobInterrupted` if a restart may help."""
    if not prepare(tpu, archive, command):
        send_secrets(tpu)
        say(f"Starting on every worker: {shown(command)}")
        tpu.do("start the job", START, uuid.uuid4().hex, digest(command), *command)
    if not (ends := follow(tpu)):
        return 0
    if "stopped" in ends:
        raise LaunchError("The job was ended with `stop`.")
    tpu.do("read the logs", FAILURES)
    tpu.do("stop the other workers", STOP, str(6 * tpu.options.poll_seconds))  # they may be saving
    tpu.pause()
    tpu.check_alive()  # a worker whose peer was preempted fails like any other
    if ends & {TERMINATED, "lost"}:
        raise JobInterrupted("The job got SIGTERM." if TERMINATED in ends else "A worker lost the job, as in a reboot.")
    status = min(map(int, ends))
    say(f"The command failed with status {status}, and is not run again.")
    return status


def run(tpu: Tpu, archive: Path, command: list[str]) -> int:
    if tpu.options.spot and not any("gs://" in word for word in command):
        say("A preemption erases the workers' disks. A run resumes only if its run_dir is a gs:// path.")
    for restart in range(tpu.options.max_restarts + 1):
        if restart:
            say(f"Restart {restart} of at most {tpu.options.max_restarts}.")
        try:
            return attempt(tpu, archive, command)
        except JobInterrupted as interruption:
            say(str(interruption))
    raise LaunchError(f"Giving up after {tpu.options.max_restarts} restart(s). See --max_restarts.")


def jupyter(tpu: Tpu) -> int:
    port = str(tpu.options.port)
    send_secrets(tpu, worker="0")
    say("Open the address that Jupyter prints. Ctrl-C ends it.")
    # With a terminal on the far side, Jupyter ends when the connection does.
    tunnel = ["-tt", "-o", "ExitOnForwardFailure=yes", "-L", f"127.0.0.1:{port}:127.0.0.1:{port}"]
    return tpu.gcloud("tpu-vm", "ssh", tpu.name, "--worker=0", remote(JUPYTER, port), "--", *tunnel).returncode


def say(text: str) -> None:
    print(f"launch: {text}", file=sys.stderr, flush=True)


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("action", choices=("run", "create", "jupyter", "stop", "delete"))
    add("--name", required=True, help="of the TPU")
    add("--zone", required=True, help="such as us-east5-b")
    add("--project", help="by default, gcloud's")
    add("--type", help="of a TPU that has to be created, such as v4-8, v5e-16, v5p-32 or v6e-8")
    add("--runtime", help="the runtime version; by default, the one for the generation")
    add("--spot", action="store_true", help="ask for Spot capacity, which can be preempted")
    add("--create_flag", action="append", default=[], help="handed to gcloud's create, as in --create_flag=--reserved")
    add("--secret", action="append", default=[], metavar="NAME", help="a variable of this shell for the job to get")
    add("--checkout", type=Path, default=ROOT, help="the git checkout to copy; by default, this one")
    add("--max_restarts", type=int, default=20, help="after preemptions; a command that fails is not run again")
    add("--poll_seconds", type=float, default=15, help="between looks at the TPU and the job")
    add("--port", type=int, default=8888, help="Jupyter's, on both ends of the tunnel")
    add("--dry_run", action="store_true", help="print the gcloud commands for a new TPU, and run none")
    split = argv.index("--") if "--" in argv else len(argv)
    options, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    if (options.action == "run") != bool(command):
        parser.error("run, and only run, takes a command after --, as in: run ... -- python train.py")
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", options.name):
        parser.error(f"--name is {options.name!r}; use lower-case letters, digits and hyphens, and a letter first.")
    if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in options.secret):
        parser.error("--secret takes only a variable's name. Export its value, so that it is in no command line.")
    if options.max_restarts < 0 or not options.poll_seconds > 0 or not 0 < options.port < 65536:
        parser.error("--max_restarts must be 0 or more, --poll_seconds above 0, and --port from 1 to 65535.")
    return options, command


def launch(options: argparse.Namespace, command: list[str]) -> int:
    tpu = Tpu(options, read_secrets(options.secret, command))
    if options.type:
        creation_flags(options)  # a mistake shows now, and not at the first preemption
    if not options.dry_run and not shutil.which("gcloud"):
        raise LaunchError("gcloud is not on PATH. Install the Google Cloud CLI, or use --dry_run.")
    if options.action == "delete":
        tpu.delete()
        return 0
    if options.action == "stop":
        tpu.do("stop the job", STOP, "0")
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        pack(options.checkout, archive := Path(scratch) / "meshlm.tar.gz")
        try:
            if options.action == "run":
                return run(tpu, archive, command)
            prepare(tpu, archive, [])
            return jupyter(tpu) if options.action == "jupyter" else 0
        finally:
            place = [f"--name={tpu.name}", f"--zone={options.zone}"]
            place += [f"--project={options.project}"] if options.project else []
            say(f"A TPU is billed until it is deleted: python -m end_to_end.launch delete {shlex.join(place)}")


def main() -> None:
    try:
        sys.exit(launch(*parse(sys.argv[1:])))
    except (LaunchError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        say("Interrupted. A job that has started goes on: the same `run` follows it again, and `stop` ends it.")
        sys.exit(130)


if __name__ == "__main__":
    main()
