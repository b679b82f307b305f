"""The programs in examples/."""

import re
import runpy
import subprocess
import sys

from servers import client_for, running
from support import CHECKOUT, HELLO

EXAMPLES = CHECKOUT / "examples"


def output_of(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True, errors="replace")


def test_compare(bundles):
    output = output_of("compare.py", bundles["int6"], "Hello")
    plain, drafted = re.findall(r"--- speculate='\w+' ---\n(.*?)\n\n200 tokens from \d+ passes", output, re.S)
    assert plain == drafted and re.search(r"Same tokens: yes\nSpeed with speculation: \d+\.\d\dx\n$", output)


def test_the_assistant(bundles):
    tickets = re.findall(
        r"Ticket: \{'topic': '\w+', 'urgent': \w+\} \((\d+) of", output_of("assistant.py", bundles["int6"])
    )
    assert len(tickets) == 2 and min(map(int, tickets)) > 40


def test_the_mounted_server(generator):
    application = runpy.run_path(str(EXAMPLES / "mounted.py"))["application"](generator)
    with running(application) as url, client_for(f"{url}/llm/v1") as client:
        events = client.chat.completions.create(model="any", messages=HELLO, max_tokens=9, stream=True)
        assert "".join(e.choices[0].delta.content for e in events) == generator.generate(HELLO, max_tokens=9).text
        motto = generator.generate([{"role": "user", "content": "Give me a motto."}], max_tokens=24).text
        assert client.get(f"{url}/motto", cast_to=str) == motto
