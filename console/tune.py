"""What `foredraft tune` prints."""

from ..engines.bundle.memory_plan import format_bytes
from ..errors import visible
from ..exporter.tune.ranking import Ranking
from .tables import Table, print_table, ratio


def print_ranking(ranking: Ranking) -> None:
    rows = [
        [
            "" if candidate.left_out else str(place),
            candidate.name,
            format_bytes(candidate.memory),
            ratio(candidate.heat) if candidate.heat else f"left out: {candidate.left_out}",
            ratio(candidate.final) if candidate.final else "",
        ]
        for place, candidate in enumerate(ranking.candidates, 1)
    ]
    print_table(Table(["", "Draft", "Memory in all", "Speed-up: heat", "Final"], rows))
    print(visible(ranking.verdict))
