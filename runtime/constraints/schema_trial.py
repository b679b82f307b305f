"""A program that compiles a grammar within limits, in a process that may crash or be killed. It imports no Foredraft.

Its arguments are the folder that holds llguidance, seconds of CPU time, and bytes of memory. It reads the grammar from
standard input, and writes `READY` before it compiles. Its status is 0 if that stayed within the limits, even if
llguidance refused the grammar.
"""

import sys
import threading

READY = b"ready"

_STACK = 2 << 20  # bytes: less than the thread has that will compile it again


def main(folder: str, seconds: str, memory: str) -> None:
    sys.path.append(folder)
    import llguidance

    grammar = sys.stdin.buffer.read().decode()
    tokenizer = llguidance.LLTokenizer("byte")
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: int(seconds)}
        if sys.platform == "linux":
            limits[resource.RLIMIT_DATA] = int(memory)
        for kind, most in limits.items():
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK)
    thread = threading.Thread(target=lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask())
    sys.stdout.buffer.write(READY)
    sys.stdout.buffer.flush()
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
