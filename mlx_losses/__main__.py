"""`python -m mlx_losses COMMAND`."""

import argparse
import sys
from pathlib import Path

from . import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mlx_losses")
    parser.add_argument("--version", action="version", version=f"mlx-losses {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "time and peak memory beside a copy of the logits, stock MLX and other libraries"
    command = commands.add_parser("bench", help=about, description=about)
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    command.add_argument("--only", default="", metavar="TEXT", help="cases with this in their name")
    command.add_argument("--large", action="store_true", help="sizes for a GPU with 80 GB")
    about = "check every kernel, a chunked loss and MLX's behaviour on this machine's devices"
    commands.add_parser("check", help=about, description=about)
    commands.add_parser("lora", help="mlx_lm.lora, without holding all the logits")
    about = "build the extension again for the MLX that is installed, and check it"
    commands.add_parser("rebuild", help=about, description=about)
    return parser


def _main() -> int:
    # Each command is imported when it runs, since all but `rebuild` need a working extension.
    if sys.argv[1:2] == ["lora"]:  # Its flags are mlx-lm's.
        from ._commands import lora

        return lora.main(sys.argv[2:])
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.command == "rebuild":
        from ._commands import rebuild

        return rebuild.main()
    from ._commands import bench, check

    if arguments.command == "check":
        return check.main()
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {arguments.json}")
    return bench.main(arguments.json, arguments.only, arguments.large)


if __name__ == "__main__":
    sys.exit(_main())
