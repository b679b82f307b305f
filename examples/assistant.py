"""An assistant inside an asyncio application: two customers at once, and a ticket for each as JSON.

python examples/assistant.py BUNDLE
"""

import asyncio
import json
import sys

from foredraft import Generator

SYSTEM = {"role": "system", "content": "You work at a bicycle shop. Be brief."}
TICKET = {
    "type": "object",
    "properties": {"topic": {"enum": ["repair", "order", "other"]}, "urgent": {"type": "boolean"}},
    "required": ["topic", "urgent"],
    "additionalProperties": False,
}


async def attend(generator: Generator, question: str) -> None:
    messages = [SYSTEM, {"role": "user", "content": question}]
    answer = ""
    async for chunk in generator.astream(messages, max_tokens=48):
        answer += chunk.text  # an application would send it on at once

    # The second turn reads only what is new.
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "File a ticket as JSON."}]
    filed = await generator.agenerate(messages, json_schema=TICKET)
    reused = f"{filed.stats.reused_tokens} of {filed.stats.prompt_tokens} tokens reused"
    print(f"> {question}\n{answer}\nTicket: {json.loads(filed.text)} ({reused})\n")


async def main(bundle: str) -> None:
    with Generator(bundle) as generator:
        questions = ["My brakes have failed!", "Can I order a bell?"]
        await asyncio.gather(*(attend(generator, question) for question in questions))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
