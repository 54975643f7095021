"""The `keras-vlad search` command."""

import gc
import json
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from keras_vlad.cli import options
from keras_vlad.core.log import log_info, log_warning, logger
from keras_vlad.core.output_guard import REPORT, check_output


def search(
    directory: options.IndexDirectory,
    queries: Annotated[
        list[str], Argument(help="Images, videos or directories (for faces, one per person).")
    ],
    top: Annotated[int, Option(help="Maximum number of matches per query.")] = 5,
    as_json: options.AsJson = False,
    report: Annotated[Path | None, Option(metavar="F.html", help="Write an HTML report.")] = None,
    every: options.Every = None,
    sequence: Annotated[
        bool | None, Option(help="Treat the queries as one ordered sequence. Default for a video.")
    ] = None,
    route: Annotated[Path | None, Option(metavar="F.gpx", help="Write the route as GPX or GeoJSON.")] = None,
    detector: options.DetectorFile = None,
    cropped: options.Cropped = False,
    verify: Annotated[bool, Option(help="Verify the top candidates with local features.")] = True,
    exact: Annotated[bool, Option("--exact", help="Use exact search instead of the IVF-PQ index.")] = False,
    device: options.Device = "cpu",
) -> None:
    """Search an index for the place or the person in each query."""
    from keras_vlad.index.index import Index
    from keras_vlad.index.search.results import SearchResult

    if report:
        check_output(report, REPORT, inputs=queries)
    index = Index.open(directory, detector=detector, cropped=cropped or None, device=device)
    log_info(f"Model: {index.info or 'none'}")
    if index.caution:
        log_warning(index.caution)
    reported_results, has_error = [], False

    def print_results() -> Iterator[SearchResult]:
        nonlocal has_error
        results = index.answers(queries, top=top, every=every, sequence=sequence, verify=verify, exact=exact)
        for result in results:
            print(json.dumps(result.to_json()) if as_json else result, flush=True)
            if not gc.isenabled():  # `main` disabled it for startup, but a long video needs it.
                gc.freeze()
                gc.enable()
            if result.error:
                logger.error(f"Error: {result.error}")
                has_error = True
            if report:
                reported_results.append(result)
            yield result

    if route:
        from keras_vlad.index.route_export import write_route

        log_info(f"Wrote {write_route(index, print_results(), route):,} positions to {route}")
    else:
        deque(print_results(), maxlen=0)
    if report:
        from keras_vlad.workflows.reports.search import write_search_report

        write_search_report(index, reported_results, report)
        log_info(f"Wrote {report}")
    if has_error:
        raise Exit(1)
