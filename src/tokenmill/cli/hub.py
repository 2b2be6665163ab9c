"""The commands `pull`, `list` and `rm`, which work on the Hugging Face cache."""

import datetime
import json
import os
import sys
from typing import Annotated

from typer import Argument

from .options import Json, OptionValues, engine_options, with_option_groups

Names = Annotated[list[str], Argument(metavar="MODEL...", help="OWNER/REPO, OWNER/REPO:Q4_K_M or a URL on the Hub.")]


@with_option_groups(engine=engine_options("revision", "trust_remote_code"))
def pull(names: Names, *, engine: OptionValues) -> None:
    """Download models from the Hugging Face Hub, and print where they are. One that cannot run is refused first."""
    from ..checkpoints import Checkpoint
    from ..models import model_for

    for name in names:
        if os.path.exists(name):
            raise ValueError(f"{name} is a path on this machine, so there is nothing to download")
        checkpoint = Checkpoint(name, progress=True, revision=engine["revision"])
        model_for(checkpoint, engine["trust_remote_code"])
        checkpoint.download()
        checkpoint.projector_file()
        print(checkpoint.local_name)


def list_models(as_json: Json = False) -> None:
    """List the models in the Hugging Face cache."""
    from ..checkpoints.hub_cache import cached_models
    from ..models.footprint import in_units

    models = cached_models()
    if as_json:
        print(json.dumps([model._asdict() for model in models], indent=2))
        return
    width = max((len(model.name) for model in models), default=0)
    for name, size, modified in models:
        print(f"{name:{width}}  {in_units(size):>9}  {datetime.date.fromtimestamp(modified)}")
    if not models:
        print("The cache holds no model; `tokenmill pull OWNER/REPO` downloads one.", file=sys.stderr)


def remove(names: Names) -> None:
    """Delete models from the Hugging Face cache, which other programs share. OWNER/REPO alone is all of its files."""
    from ..checkpoints.hub_cache import removal_of
    from ..models.footprint import in_units

    for name, removal in {name: removal_of(name) for name in names}.items():  # all are found before any is deleted
        if removal.repository.repo_path.exists():
            print(f"Removed {name}, which frees {in_units(removal.carry_out())}", file=sys.stderr)
