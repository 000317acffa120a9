"""The `splitserve` command."""

import argparse
import os
import sys

_SERVERS = {
    "serve": "Run a context server and a generation server on this machine.",
    "context": "Run a context server, which prefills prompts.",
    "generation": "Run a generation server, which clients call. Without --context it runs both phases.",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # only now, as it would slow every command's start

        print(f"splitserve {version('splitserve')}")
        parser.exit()


def main() -> None:
    # Imported here, after `python -m splitserve` has put the import path right.
    from common.errors import StartupError
    from splitserve.cli import bench, flags, pair, prompting, servers

    parser = argparse.ArgumentParser(prog="splitserve", description="Disaggregated LLM serving over gRPC.")
    parser.add_argument("--version", action=_Version, nargs=0, help="Print the version and exit.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _SERVERS.items():
        flags.add_flags(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False), name)
    prompting.add_commands(commands)
    bench.add_command(commands)
    arguments = parser.parse_args()
    try:
        if arguments.command in _SERVERS:
            options = flags.read_options(commands.choices[arguments.command], arguments)
            if arguments.command == "serve":
                pair.run_pair(options)
            else:
                servers.run(arguments.command, options)
        else:
            arguments.run(arguments)
    except StartupError as error:
        sys.exit(f"splitserve {arguments.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os._exit(141)  # Python's own exit would try to flush again
