"""The scripts' shared command line: `--config`, `--config.KEY=VALUE` and `--model`, and errors without tracebacks."""

import atexit
import gc
import io
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from typing import NoReturn

from absl import app, flags

from .configs.base import Config
from .configs.loading import load_config
from .errors import UserError
from .hosts import Interrupted
from .runtime import skip_absent_tpus

flags.DEFINE_string("config", "", "A recipe: a Python or JSON file, or the name of one in configs/.")
flags.DEFINE_string("model", None, "Short for --config.model.source.")


def split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns `argv` without its `--config.KEY` flags, and their values by key. A flag with no value means true."""
    rest = []
    overrides = {}
    queue = list(argv)
    while queue:
        argument = queue.pop(0)
        if not argument.startswith("--config."):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals:
            value = queue.pop(0) if queue and not queue[0].startswith("--") else "true"
        overrides[key] = value
    return rest, overrides


def run(main: Callable[..., None], takes_command: bool = False) -> NoReturn:
    """Calls `main(config)`, or `main(config, command)` for a script whose first argument is a command.

    It then exits the process. A user's mistake or an interruption is printed as one message, without a traceback.
    """
    argv, overrides = split_overrides(sys.argv)

    def config_from_flags() -> Config:
        if flags.FLAGS.model is not None:
            overrides["model.source"] = flags.FLAGS.model
        return load_config(flags.FLAGS.config, overrides)

    def main_with_messages(arguments: list[str]) -> None:
        _log_to_terminal()
        try:
            extra = arguments[2:] if takes_command else arguments[1:]
            if extra:
                raise UserError(f"Unexpected argument {extra[0]!r}. Flags are written --name=value; see --help.")
            main(config_from_flags(), *arguments[1:])
        except (UserError, OSError) as error:
            sys.exit("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]))
        except Interrupted as interrupted:
            print(interrupted, file=sys.stderr)
            sys.exit(interrupted.exit_code)
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)

    for name in ("config", "model"):  # --help lists these with the script's own
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flags.FLAGS[name])
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    skip_absent_tpus()
    # The garbage collector would spend about a second on the libraries' objects, during the run and at the exit.
    gc.freeze()
    atexit.register(gc.freeze)
    app.run(main_with_messages, argv)
    raise AssertionError("app.run exits")


def _log_to_terminal() -> None:
    """Sends meshlm's log to standard output, without prefixes."""
    logging.getLogger().setLevel(logging.WARNING)  # other libraries log only their warnings
    if isinstance(sys.stdout, io.TextIOWrapper):  # examples are printed, and the locale may not have their characters
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("meshlm")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    log.propagate = False


def command(script: str) -> str:
    """Returns the command with which this user would start `script`: the installed one, or this Python on the file."""
    if not sys.argv[0].endswith(".py"):
        return f"meshlm-{script}"
    python = "python" if shutil.which("python") == sys.executable else os.path.relpath(sys.executable)
    return shlex.join([python, os.path.join(os.path.dirname(sys.argv[0]), f"{script}.py")])
