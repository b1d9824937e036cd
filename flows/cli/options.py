"""The arguments and options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from ...settings import RECIPES

if TYPE_CHECKING:
    ModelName = str
else:
    ModelName = Literal[*RECIPES]

Model = Annotated[ModelName, Option(help="The model to train.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Photos = Annotated[list[Path], Argument(metavar="PATH...", help="Photos, directories or archives.")]
Sources = Annotated[list[Path], Argument(metavar="PATH...", help="Directories, archives or label tables.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting for this run alone.")
]
