"""What a draft is worth, and what may be spent on finding out. Costs are relative, as in `verify_cost.py`."""

import math

_MARGIN = 0.05  # a smaller gain is within the error of the estimates
_ROW_GROUP = 4  # rows over which the cost of a further one is averaged
_NEGLIGIBLE = 0.01  # a probability
_USUAL_CHILD = 0.3  # a child's probability as a share of its parent's, where the parent's is small


class DraftBudget:
    """Prices one step's draft as it grows, likeliest node first.

    For each size, profit = expected accepted tokens x `token_worth` - the cost of verifying. The most profitable size
    is used. A node's probability is that of its whole path, so it is also the number of tokens that it should add.
    """

    def __init__(
        self, costs: list[float], token_worth: float, least: int = 0, caution: float = 0.0, node_cost: float = 0.0
    ) -> None:
        """`costs` are those of the target's pass by number of nodes, and `token_worth` is what a token saves.

        `caution` is added to what a draft must be expected to gain, until a neural drafter's guess is made. `node_cost`
        is the time that choosing a node takes, which is all that a node costs where rows are free.
        """
        self.costs = costs  # of the target's pass, by number of nodes. Its length bounds the draft's
        self.least = least  # nodes that are drafted whatever they cost
        self.worth = token_worth
        self._caution = caution
        self.least_prob = node_cost / token_worth  # the least probability that repays choosing a node
        self.least_to_expand = self.least_prob / _USUAL_CHILD  # the probability of a node whose children are sought
        self.start_over()

    def start_over(self) -> None:
        """Forget the nodes that were added."""
        self.length = 0  # the most profitable so far
        self.expected = [0.0]  # accepted nodes, by length
        self._profit = _MARGIN + self._caution - self.costs[0]

    def add(self, prob: float) -> bool:
        """Add a node whose probability is `prob`, or return False if no draft that has it can be the best.

        Nodes must be added likeliest first.
        """
        length = len(self.expected)
        expected = self.expected[-1] + prob
        profit = expected * self.worth - self.costs[length]
        if length <= self.least or (profit > self._profit and prob >= self.least_prob):
            self.length = length
            self._profit = profit
        elif prob < self.least_prob or not self._may_pay_later(profit, prob * self.worth, length):
            return False
        self.expected.append(expected)
        return True

    def row_price(self) -> float:
        """Return the probability that a further node needs, to repay its row or to displace the least likely node."""
        length = self.length
        price = self.expected[length] - self.expected[length - 1] if length else math.inf
        for rows, cost in enumerate(self.costs[length + 1 : length + 1 + _ROW_GROUP], 1):
            price = min(price, (cost - self.costs[length]) / rows / self.worth)
        return max(price, self.least_prob)

    def pays(self, gain: float, cost: float) -> bool:
        """True if a drafter's pass, which adds `gain` expected tokens, saves more time than its `cost`."""
        if gain * self.worth - cost <= (0.0 if self.length else _MARGIN):
            return False
        self._caution = 0.0
        return True

    def regret(self, costs: list[float], drafting: float) -> float:
        """Return the profit that the chosen length loses against the best length, if the true costs are `costs`.

        The alternatives include not drafting at all, which would also have saved the time `drafting`.
        """
        profits = [expected * self.worth - cost for expected, cost in zip(self.expected, costs, strict=False)]
        return max(*profits, profits[0] + drafting) - profits[self.length]

    def _may_pay_later(self, profit: float, each: float, length: int) -> bool:
        """Whether a draft longer than `length` could be the best, if every further node were worth `each`.

        Kernels take rows in groups, so the nodes that follow may make up for one costly row.
        """
        gain = profit + self.costs[length]
        for cost in self.costs[length + 1 :]:
            gain += each
            if gain - cost > self._profit:
                return True
        return False


def token_cost(costs: list[float], rate: float, guess_cost: float, later_cost: float) -> float:
    """The time for a token, with chains of the best length that are accepted at `rate`."""
    tokens = 1.0
    prob = 1.0
    best = costs[0]
    for length in range(1, len(costs)):
        prob *= rate
        tokens += prob
        best = min(best, (costs[length] + guess_cost + (length - 1) * later_cost) / tokens)
        if prob * rate < _NEGLIGIBLE:
            break
    return best


def best_run(chances: list[float], costs: list[float], to_beat: float) -> int:
    """The length of chain with the least time for a token, or 0 if none beats `to_beat` by the margin.

    `chances` are those of accepting each node, and `costs` are by number of nodes.
    """
    best = to_beat * (1 - _MARGIN)
    best_length = 0
    tokens = 1.0
    for length, chance in enumerate(chances, 1):
        tokens += chance
        if costs[length] / tokens < best:
            best = costs[length] / tokens
            best_length = length
    return best_length


class ExplorationBudget:
    """An allowance of time that exploring may lose. It grows by `income` a step, and debts carry over."""

    def __init__(self, income: float, opening: float) -> None:
        self._income = income
        self.balance = opening

    def earn(self) -> None:
        self.balance += self._income

    def spend(self, amount: float, keep_at_most: float = float("inf")) -> None:
        self.balance = min(self.balance - amount, keep_at_most)
