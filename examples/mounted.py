"""The OpenAI API under /llm of an application that has routes of its own, all on one generator.

python examples/mounted.py BUNDLE
"""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from foredraft import Generator, create_app


def application(generator: Generator) -> Starlette:
    async def motto(request: Request) -> PlainTextResponse:
        result = await generator.agenerate([{"role": "user", "content": "Give me a motto."}], max_tokens=24)
        return PlainTextResponse(result.text)

    return Starlette(routes=[Route("/motto", motto), Mount("/llm", create_app(generator))])


if __name__ == "__main__":
    with Generator(sys.argv[1]) as generator:
        uvicorn.run(application(generator), host="127.0.0.1", port=8000)
