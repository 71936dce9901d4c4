"""The command line. Each command is a function in the module of the same name."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from detectd import logs
from detectd.errors import DetectdError

app = typer.Typer(
    help="An object-detection server: images in over HTTP or gRPC, boxes out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, the API key among them
)
app.callback()(lambda: None)
for _name in ("serve", "detect", "eval", "build", "profile"):
    if find_spec(f"detectd.cli.{_name}"):
        app.command(_name)(getattr(import_module(f"detectd.cli.{_name}"), _name))


def main() -> None:
    logs.configure()
    try:
        app()
    except DetectdError as error:
        sys.exit(f"error: {error}")
