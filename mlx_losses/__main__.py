"""`mlx_losses COMMAND`, or `python -m mlx_losses COMMAND`."""

import argparse
import importlib
import sys
from pathlib import Path

from . import __version__

# These have parsers of their own.
_TRAINING = {
    "lora": "fine-tune a model, with the flags of mlx_lm.lora",
    "dpo": "train a model on pairs of a chosen and a rejected answer",
    "dwq": "improve a quantized model, with the flags of mlx_lm.dwq",
}


def _add_kld_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--reference", metavar="MODEL", help="a folder or repo; not needed with a full --cache")
    add("--model", nargs="+", action="extend", required=True, help="the models to judge")
    add("--text", type=Path, required=True, metavar="FILE", help="what the models read")
    add("--context", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    add("--chunks", type=int, metavar="N", help="use only the first N chunks")
    add("--cache", type=Path, metavar="DIR", help="keep the reference's results here")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--plot", type=Path, metavar="FILE", help="plot KL against size, as PNG, SVG or PDF")
    add("--trust-remote-code", action="store_true", help="let a model run code of its own")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mlx_losses")
    parser.add_argument("--version", action="version", version=f"mlx-losses {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "time and peak memory beside a copy of the logits, stock MLX and other libraries"
    command = commands.add_parser("bench", help=about, description=about)
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    about = "cases with one of these in their name or shape"
    command.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help=about)
    command.add_argument("--large", action="store_true", help="sizes for a GPU with 80 GB")
    about = "check every kernel, a chunked loss and MLX's behaviour on this machine's devices"
    commands.add_parser("check", help=about, description=about)
    about = "how far each model is from a reference model, by exact KL divergence"
    _add_kld_flags(commands.add_parser("kld", help=about, description=about))
    for name, about in _TRAINING.items():
        commands.add_parser(name, help=about)
    about = "build the extension again for the MLX that is installed, and check it"
    commands.add_parser("rebuild", help=about, description=about)
    return parser


def main() -> int:
    """Runs a command. An error that it has made for the user ends it with that one line."""
    prefix = f"[{''.join(sys.argv[1:2])}] "
    try:
        return _run()
    except KeyboardInterrupt:
        print(f"{prefix}Interrupted.", file=sys.stderr)
        return 130
    except (ValueError, ImportError) as error:
        if str(error).startswith(prefix):
            raise SystemExit(str(error)) from None
        raise


def _run() -> int:
    # Each command is imported when it runs, since all but `rebuild` need a working extension.
    if sys.argv[1:] and sys.argv[1] in _TRAINING:
        importlib.import_module(f"{__package__}._commands.{sys.argv[1]}").main(sys.argv[2:])
        return 0
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.command == "rebuild":
        from ._commands import rebuild

        return rebuild.main()
    if arguments.command == "kld":
        from ._commands import kld

        return kld.main(arguments)
    if arguments.command == "check":
        from ._commands import check

        return check.main()
    from ._commands import bench

    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {arguments.json}")
    return bench.main(arguments.json, arguments.only, arguments.large)


if __name__ == "__main__":
    sys.exit(main())
