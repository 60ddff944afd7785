"""FastAPI in front of the handlers of `language_model.py`. It needs fastapi and uvicorn.

    uvicorn --app-dir examples language_model_web:app
    curl --no-buffer 'localhost:8000/generate?prompt=Once+upon+a+time&max_tokens=40'

A client that hangs up cancels its call, which frees its place in the batch.
"""

from collections.abc import AsyncIterator

import brokerd
import numpy as np
from brokerd import aio
from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse

app = FastAPI()


@app.get("/generate")
async def generate(prompt: str, max_tokens: int = Query(20, ge=1, lt=2**31)) -> StreamingResponse:
    request = {
        "prompt": np.array([prompt.encode()], object),
        "max_tokens": np.array([max_tokens], np.int32),
    }
    responses = aio.stream("generate", request)
    # Until the first response has been sent, a failure can still have a status of its own.
    try:
        first = await anext(responses)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    except brokerd.BrokerError as error:
        raise HTTPException(503, str(error)) from None

    async def pieces() -> AsyncIterator[bytes]:
        async with responses:
            yield first["text"][0]
            async for response in responses:
                yield response["text"][0]

    return StreamingResponse(pieces(), media_type="text/plain")
