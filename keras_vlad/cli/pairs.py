"""The `keras-vlad pairs` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from keras_vlad.cli import options


def pairs(
    directory: options.IndexDirectory,
    out: Annotated[Path, Option(help="Output text file.")],
    queries: Annotated[Path | None, Option(metavar="IMAGES", help="Queries to pair with the map.")] = None,
    top: Annotated[int, Option(help="Number of most similar images to pair with each image.")] = 20,
    gps: Annotated[
        int | None, Option(metavar="N", help="Also pair the N spatially nearest. Default: half of --top.")
    ] = None,
    turns: Annotated[bool, Option("--turns", help="Compare images at all 90-degree rotations.")] = False,
    root: Annotated[Path | None, Option(help="Directory that image names are relative to.")] = None,
    device: options.Device = "cpu",
) -> None:
    """Write image pairs for matching in hloc or COLMAP."""
    from keras_vlad.index.index import Index
    from keras_vlad.index.pairs import write_pairs

    index = Index.open(directory, device=device)
    pair_count = write_pairs(index, out, queries=queries, top=top, gps=gps, turns=turns, root=root)
    print(f"Wrote {pair_count:,} pairs to {out}")
