"""The `keras-vlad remove` command."""

from typing import Annotated

from typer import Argument, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info


def remove(
    directory: options.IndexDirectory,
    paths: Annotated[list[str] | None, Argument(help="Images, videos or directories to remove.")] = None,
    person: Annotated[str | None, Option(metavar="NAME", help="Remove all entries of this person.")] = None,
    undo: Annotated[bool, Option("--undo", help="Allow `index` to add these entries again.")] = False,
) -> None:
    """Erase images or a person from an index, and exclude them from its updates."""
    from keras_vlad.workflows.remove import remove_entries, restore_entries

    if undo:
        restore_entries(directory, paths or (), person=person)
        print(f"The removal is undone. Run `keras-vlad index` to add the entries to {directory} again.")
        return
    entry_count = remove_entries(directory, paths or (), person=person)
    print(f"Removed {entry_count:,} entries from {directory}.")
    if not entry_count:
        log_info("The entries were already removed, and their erasure is complete.")
    log_info("The source files are unchanged. `index` skips them until you repeat this command with --undo.")
