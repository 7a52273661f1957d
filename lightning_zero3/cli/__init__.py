"""The `lightning-zero3` command. Each subcommand is a module that imports torch only when it runs."""

import argparse
import sys
from collections.abc import Sequence

from lightning_zero3.cli import convert, export, plan, report

_COMMANDS = {"report": report, "plan": plan, "export": export, "convert": convert}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status: 1 after an error, printed without a traceback; 2 for bad usage."""
    # An abbreviation that worked once would have to work for ever, whatever flags are added.
    parser = argparse.ArgumentParser(
        prog="lightning-zero3", description="Tools of lightning-zero3.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(
            commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    parsed = parser.parse_args(arguments)
    try:
        return _COMMANDS[parsed.command].run(parsed) or 0
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        print(f"lightning-zero3 {parsed.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
