"""The `rewritelang` command."""

from __future__ import annotations

from pathlib import Path

import click

from rewritelang.errors import CheckError, InputError


@click.group()
def commands() -> None:
    """Rewrite ONNX and PyTorch graphs with rules."""


@commands.command()
@click.argument("rules", nargs=-1, required=True)
@click.argument("model")
@click.option("-o", "--output", type=Path)
@click.option("--no-verify", is_flag=True)
@click.option("--dry-run", is_flag=True)
@click.option("--opset", type=int)
def apply(
    rules: tuple[str, ...],
    model: str,
    output: Path | None,
    no_verify: bool,
    dry_run: bool,
    opset: int | None,
) -> None:
    from rewritelang.api.rules import load

    result = load(*rules).apply(model, verify=not no_verify, opset=opset)
    if not dry_run:
        result.save(output or Path(model).with_suffix(".rewritten" + Path(model).suffix))
    click.echo(result)


def main() -> int:
    try:
        commands()
    except (CheckError, InputError) as error:
        click.echo(f"error: {error}", err=True)
        return 1 if isinstance(error, CheckError) else 2
    return 0
