"""Two replicas on Ray Serve, started by the documented command."""

import os
import signal
from contextlib import suppress

import openai
import psutil
import pytest

from foredraft import Generator
from servers import client_for, serving, wait_until
from support import HELLO


def listening(process):
    """The addresses on which it or any of its descendants takes connections."""
    found = set()
    for each in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            sockets = [one for one in each.net_connections() if one.status == psutil.CONN_LISTEN]
            found |= {one.laddr.ip.removeprefix("::ffff:") for one in sockets}
    return found


@pytest.mark.slow
def test_service_goes_on_after_a_replica_is_killed(bundles, tmp_path):
    with Generator(bundles["int6"]) as generator:
        expected = generator.generate(HELLO, max_tokens=24).text
    asked = {"model": "any", "messages": HELLO, "max_tokens": 24}
    with serving(tmp_path / "log", bundles["int6"], "--replicas", 2) as (process, url), client_for(url) as client:

        def replicas():
            found = set()
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    found |= {child.pid} if "ServeReplica" in " ".join(child.cmdline()) else set()
            return found

        def answers():
            with suppress(openai.InternalServerError):  # one that was sent to the dead replica
                whole = client.chat.completions.create(**asked).choices[0].message.content
                events = client.chat.completions.create(**asked, stream=True)
                return whole == "".join(event.choices[0].delta.content for event in events) == expected

        first, second = replicas()
        assert listening(process) == {"127.0.0.1"}
        assert all(answers() for _ in range(4))
        os.kill(first, signal.SIGKILL)
        assert sum(bool(answers()) for _ in range(10)) >= 9
        wait_until(lambda: len(replicas() - {first}) == 2)
        assert second in replicas() and answers()
        assert listening(process) == {"127.0.0.1"}
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(90) == 0
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
