"""Reads the part of a source that an update covers, each file with its own options."""

from keras_vlad.core.errors import InputError
from keras_vlad.core.log import log_warning
from keras_vlad.data.item import Item
from keras_vlad.data.reader import expand_videos, read_items
from keras_vlad.data.sources import list_files_by_suffix
from keras_vlad.data.tabular.header import TABLE_SUFFIXES
from keras_vlad.index.extraction.tasks import ExtractionTask, group_into_tasks
from keras_vlad.index.sync.file_options import FileOptions, ReadOptions
from keras_vlad.index.sync.file_state import is_within


def read_tasks(options: FileOptions, *, people: bool, sets: bool, allow_empty: bool) -> list[ExtractionTask]:
    """Returns the tasks within `options.scope`.

    A directory with no images is an error even with `allow_empty`, because it may be an unmounted disk.
    """
    source, scope = options.source, options.scope
    allow_empty &= source.is_file() or bool(list_files_by_suffix(source, TABLE_SUFFIXES))

    def list_items(listing: tuple[str | None, str | None]) -> list[Item]:
        layout, images = listing
        items = read_items(
            source, people=people, layout=layout, images=images, allow_empty=allow_empty, expand=False
        )
        if scope == source:
            return items
        # A set is pooled from all the files of its person, including those outside the scope.
        names = {item.person for item in items if sets and item.person and is_within(str(item.path), scope)}
        return [item for item in items if item.person in names or is_within(str(item.path), scope)]

    def get_options(item: Item) -> ReadOptions:
        return options.get_options(ExtractionTask(item, item.photo))

    default_listing = _get_listing(options.get_defaults(str(scope)))
    items = list_items(default_listing)
    for listing in {_get_listing(get_options(item)) for item in items} - {default_listing}:
        try:
            others = [item for item in list_items(listing) if _get_listing(get_options(item)) == listing]
        except InputError as error:
            log_warning(f"The --layout or --images of a subdirectory cannot be applied to {source}: {error}")
            continue
        paths = {item.path for item in others}
        items = [item for item in items if item.path not in paths] + others
    if not people:
        items = expand_videos(items, track=options.explicit.get("track"), get_options=get_options)
    if not items and not (allow_empty and scope == source):
        raise InputError(f"No images in {scope} are readable as part of the source {source}.")
    return group_into_tasks(items, source if source.is_dir() else source.parent, sets=sets)


def _get_listing(options: ReadOptions) -> tuple[str | None, str | None]:
    """Returns the options that determine how a source is listed."""
    return options.get("layout"), options.get("images")
