"""Serves image search over HTTP, on the loopback interface only.

pip install fastapi uvicorn
python examples/service.py MAP [PORT]
curl --data-binary @query.jpg http://127.0.0.1:8000/search
"""

import sys
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from keras_vlad import Index, KerasVladError

MAX_UPLOAD_BYTES = 20_000_000
MAX_CONNECTIONS = 64  # With `MAX_UPLOAD_BYTES`, this bounds the memory used by uploads.


def create_app(index: Index) -> FastAPI:
    app = FastAPI(title="keras-vlad")
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_UPLOAD_BYTES)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.post("/search")
    async def search(request: Request, top: Annotated[int, Query(ge=1, le=100)] = 5) -> dict[str, Any]:
        """Searches for the image file in the request body. Returns a line of `keras-vlad search --json`."""
        image = await request.body()
        try:  # Each search runs on its own thread, and all threads share the index.
            result = await run_in_threadpool(index.search, image, top=top)
        except KerasVladError as error:
            raise HTTPException(400, str(error)) from error
        return result.to_json()

    return app


def main(index_directory: str, port: str = "8000") -> None:
    app = create_app(Index.open(index_directory))
    uvicorn.run(app, host="127.0.0.1", port=int(port), limit_concurrency=MAX_CONNECTIONS)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
