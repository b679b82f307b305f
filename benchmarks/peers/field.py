"""Each peer at 8 and at 4 bits, in its fastest plain setting and its fastest speculative one."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from types import ModuleType

from contender import Contender, decode_rate
from rounds import play_round, warm_up

from . import genai, install, llama_cpp

_PEERS = {llama_cpp: install.install_llama_cpp, genai: install.install_genai}
_TUNING_TOKENS = 32
_TUNING_PROMPT = 160  # for the speculative settings a longer one loses its middle, or reading would take all the time


def start_peers(
    stack: ExitStack, folder: Path, models: dict[str, str], tuning_prompts: list[list[int]], threads: int
) -> list[Contender]:
    half = _TUNING_PROMPT // 2
    prompts = [ids if len(ids) <= 2 * half else ids[:half] + ids[-half:] for ids in tuning_prompts]
    extremes = [min(tuning_prompts, key=len), max(tuning_prompts, key=len)]  # plain speed goes by length alone
    chosen = []
    for peer, install_peer in _PEERS.items():
        home = folder.absolute() / peer.NAME
        install_peer(home, models)
        for bits, candidates in peer.PLAIN.items():
            plain = _fastest(peer, home, bits, candidates, extremes, threads)
            drafted = _fastest(peer, home, bits, [plain | more for more in peer.speculative(bits)], prompts, threads)
            chosen += [(peer, home, plain, "plain", bits), (peer, home, drafted, "drafted", bits)]
    contenders = []
    for peer, home, setting, kind, bits in chosen:
        name = f"{peer.NAME} {bits}-bit {kind}"
        print(f"{name}: {json.dumps(setting)}")
        contenders.append(stack.enter_context(peer.start(home, setting, name, bits, threads)))
    return contenders


def _fastest(
    peer: ModuleType, home: Path, bits: int, settings: list[dict], prompts: list[list[int]], threads: int
) -> dict:
    """The rates are kept, so that a later run needn't measure them again."""
    record = home / f"tuning-{threads}-threads.json"
    rates = json.loads(record.read_text()) if record.exists() else {}
    names = [json.dumps(setting) for setting in settings]
    if not rates.keys() >= set(names):
        with ExitStack() as stack:
            contenders = [stack.enter_context(peer.start(home, json.loads(n), n, bits, threads)) for n in names]
            warm_up(contenders, prompts[0])
            rounds = [play_round(contenders, ids, _TUNING_TOKENS, turn) for turn, ids in enumerate(prompts)]
        for name in names:
            rates[name] = geometric_mean(decode_rate([runs[name]]) for runs in rounds if len(runs[name].ids) > 1)
            print(f"Tuning {peer.NAME}: {rates[name]:.1f} tokens/s with {name}", file=sys.stderr)
        record.write_text(json.dumps(rates, indent=1))
    return json.loads(max(names, key=rates.get))
