"""`Item`: an image, a face in an image or a video frame, with its metadata."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self

from keras_vlad.core.atomic_write import StrPath
from keras_vlad.core.errors import InputError
from keras_vlad.media.crops import AlignedFace
from keras_vlad.media.video import Frame

Role = Literal["database", "query"]

_POSITION_FIELDS = ("latitude", "longitude", "easting", "northing", "z")
_TUPLE_FIELDS = ("landmarks", "box")


@dataclass(frozen=True, slots=True)
class Item:
    """An input that gets one descriptor, with its metadata. Unknown fields are `None`.

    Args:
        path: The image or video file. An item that is added to an index directly may have any name.
        latitude, longitude: In degrees.
        easting, northing: In meters: UTM, or the x and y coordinates of a local map.
        person: The identity label of a face.
        place: The place label.
        time: The offset of a video frame, in seconds.
        landmarks: The eyes, nose and mouth corners of a face in a larger image, as x1, y1, ..., x5, y5.
        box: The left, top, width and height of that face, in pixels.
        z: The third axis of a robot's pose, in meters. It need not point up.
        zone: The UTM zone of `easting` and `northing`, negative in the southern hemisphere.
        heading: The camera's direction, in degrees from north.
        taken: The capture date and, if known, time, as in `2024-05-01T10:32:05`. A date with an ambiguous
            order, such as `01/02/2024`, is kept in that order.
        sequence: The ID that the frames of one traversal or video share.
        frame: The frame number within `sequence`.
        quality: The quality score of a face. Higher is better.
        role: `"database"` or `"query"`, if the source is split.
        columns: The cells of a table's unrecognized columns, keyed by column name.
    """

    path: str | None = None
    latitude: float | None = None
    longitude: float | None = None
    easting: float | None = None
    northing: float | None = None
    person: str | None = None
    place: str | None = None
    _: KW_ONLY
    time: float | None = None
    landmarks: tuple[float, ...] | None = None
    box: tuple[float, ...] | None = None
    z: float | None = None
    zone: int | None = None
    heading: float | None = None
    taken: str | None = None
    sequence: str | None = None
    frame: int | None = None
    quality: float | None = None
    role: Role | None = None
    columns: Mapping[str, str] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        has_unpaired_degrees = (self.latitude is None) != (self.longitude is None)
        if has_unpaired_degrees or (self.easting is None) != (self.northing is None):
            raise InputError(f"Coordinates must be given in pairs. Received: {self.position}.")

    @property
    def part_key(self) -> tuple[float | None, tuple[float, ...] | None]:
        """The frame time and face landmarks, which identify the item within its file."""
        return self.time, self.landmarks

    @property
    def key(self) -> tuple[str | None, object]:
        """A unique, hashable identifier."""
        return self.path, self.part_key

    @property
    def photo(self) -> StrPath | Frame:
        """The model input: a path, a `Frame` or an `AlignedFace`."""
        image = str(self.path) if self.time is None else Frame(str(self.path), self.time)
        return AlignedFace(image, self.landmarks) if self.landmarks else image

    @property
    def image_source(self) -> Any:
        """The same as `photo`, but with a `Path` instead of a `str`."""
        return Path(image) if isinstance(image := self.photo, str) else image

    @property
    def position(self) -> dict[str, float]:
        """The known coordinates, keyed by field name."""
        return {name: getattr(self, name) for name in _POSITION_FIELDS if getattr(self, name) is not None}

    @property
    def has_position(self) -> bool:
        """Whether the item has coordinates, in degrees or meters."""
        return self.latitude is not None or self.easting is not None

    @property
    def summary(self) -> str:
        """The person and the location, formatted for display."""
        location = self.place
        if self.latitude is not None:
            location = f"{self.latitude:.6f}, {self.longitude:.6f}"
        elif self.easting is not None:
            location = f"{self.easting:.1f} m east, {self.northing:.1f} m north"
        return "; ".join(filter(None, [self.person, location]))

    def to_record(self) -> dict[str, Any]:
        """Returns the known fields as JSON-serializable values, as an index stores them."""
        values = zip(_SERIALIZERS, _get_field_values(self), strict=True)
        return {name: _SERIALIZERS[name](value) for name, value in values if value is not None}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], **subclass_fields: Any) -> Self:
        """Inverts `to_record`, ignoring unknown keys. `subclass_fields` go to a subclass's constructor."""
        values = {name: value for name, value in record.items() if name in _SERIALIZERS}
        values |= {name: tuple(values[name]) for name in _TUPLE_FIELDS if name in values}
        return cls(**values, **subclass_fields)


_SERIALIZERS: dict[str, Callable[[Any], Any]] = (
    dict.fromkeys((field.name for field in fields(Item)), float)
    | dict.fromkeys(("path", "person", "place", "taken", "sequence", "role"), str)
    | dict.fromkeys(_TUPLE_FIELDS, lambda values: list(map(float, values)))
    | {"zone": int, "frame": int, "columns": dict}
)
_get_field_values = attrgetter(*_SERIALIZERS)
