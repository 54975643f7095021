"""The removals that an index remembers, as salted hashes, so that an update does not undo them."""

import hmac
import json
import os
import secrets
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Self

from keras_vlad.index.storage.store import Store


@dataclass(eq=False)
class Removal:
    """One removed person, file or directory.

    Args:
        is_person: Whether a person was removed, rather than only a path.
        targets: The hashes of the path, or of the person's names.
        contents: One hash for each removed file, which identifies it after a rename.
    """

    is_person: bool
    targets: list[str]
    contents: list[str] = field(default_factory=list)


class Exclusions:
    """The removals of a store. Changes take effect at `write_to`."""

    def __init__(self, salt: str, removals: list[Removal], moves: dict[str, list[str]]) -> None:
        self.removals = removals
        self._salt = salt
        self._moves = moves  # Maps the hash of a source to the hashes of its previous locations.
        self._path_hashes: dict[str, list[str]] = {}

    @classmethod
    def read_from(cls, store: Store) -> Self:
        """Parses the exclusions of `store`."""
        if not store.exclusions:
            return cls(secrets.token_hex(16), [], {})
        fields = json.loads(store.exclusions)
        return cls(fields["salt"], [Removal(**removal) for removal in fields["removals"]], fields["moves"])

    def write_to(self, store: Store) -> None:
        """Serializes the exclusions into `store`."""
        fields = {"salt": self._salt, "removals": [*map(asdict, self.removals)], "moves": self._moves}
        store.exclusions = json.dumps(fields).encode() if self.removals else b""

    def get_targets(self) -> set[str]:
        """Returns the hashes of all removed paths and people."""
        return {target for removal in self.removals for target in removal.targets}

    def add_removal(self, targets: list[str], contents: Iterable[str], *, is_person: bool) -> None:
        """Records a removal, or extends the existing removal of the same target."""
        removal = next((each for each in self.removals if not set(targets).isdisjoint(each.targets)), None)
        if removal is None:
            self.removals.append(removal := Removal(is_person, []))
        removal.targets = sorted({*removal.targets, *targets})
        removal.contents = sorted({*removal.contents, *contents})

    def hash_person(self, name: str) -> str:
        """Returns the salted hash of a person's name."""
        return self._hash("person", name)

    def hash_content(self, digest: str) -> str:
        """Returns the salted hash of a file's `digest`."""
        return self._hash("content", digest)

    def hash_path(self, path: str) -> list[str]:
        """Returns the hash of `path`, followed by its hashes under the previous locations of its source.

        A hash is derived from that of the parent directory, so recording a move needs no removed path.
        """
        if path not in self._path_hashes:
            parent, separator, name = path.replace("\\", "/").rpartition("/")
            hashes = [self._hash(prefix, name) for prefix in (self.hash_path(parent) if separator else [""])]
            self._path_hashes[path] = list(dict.fromkeys(hashes + self._moves.get(hashes[0], [])))
        return self._path_hashes[path]

    def _hash(self, namespace: str, text: str) -> str:
        message = f"{namespace}/{normalize_name(text)}".encode(errors="surrogatepass")
        return hmac.digest(self._salt.encode(), message, "sha256")[:12].hex()

    def add_move(self, old_path: str, new_path: str) -> None:
        """Makes the paths that were removed below `old_path` apply below `new_path` too."""
        new_hash = self.hash_path(new_path)[0]
        self._moves[new_hash] = sorted({*self._moves.get(new_hash, []), *self.hash_path(old_path)})
        self._path_hashes.clear()


def normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFC. macOS and Linux encode accents differently."""
    return unicodedata.normalize("NFC", name)


def list_ancestors(path: str) -> list[str]:
    """Returns `path` and its parent directories. `path` may be a user's own name for an entry."""
    ancestors = []
    while path:
        ancestors.append(path)
        path = path.rpartition(os.sep)[0]
    return ancestors
