"""What has been learned of one set of drafters, in one kind of call."""

from collections.abc import Sequence

from .acceptance_model import AcceptanceModel
from .draft_budget import token_cost
from .estimators import Mean

_PRIOR_LIFT = 0.7
_MOST_RATE = 0.99


class EnsembleStats:
    """The learned acceptance rates and step costs of one set of drafters, shared by the requests of a scope.

    The model-free drafters are `lookup` and `recycle`. "The model" is the neural drafter.
    """

    def __init__(self, model_free: Sequence[str], neural: str = "model") -> None:
        """`model_free` are the model-free drafters' kinds of evidence, and `neural` is the neural drafter's name."""
        self.without_model = AcceptanceModel(model_free)
        self.with_model = AcceptanceModel([*model_free, neural])
        # How often the model-free drafters' best candidate is right at the start of a step.
        self.model_free_rate = Mean(0.0, weight=2, memory=60)
        # The hits that the model added to theirs, and the `headroom` that there was for that.
        self.added = Mean(_PRIOR_LIFT, weight=4, memory=60)
        self.headroom = Mean(1.0, weight=4, memory=60)
        self.step_cost = Mean(1.0, weight=2, memory=40)
        self.step_tokens = Mean(1.0, weight=2, memory=40)

    @property
    def token_worth(self) -> float:
        """The recent cost of a token, which is what an accepted node saves."""
        return min(self.step_cost.value / self.step_tokens.value, 1.0)

    @property
    def lift(self) -> float:
        """The share of a node's `headroom` that asking the model adds to its best candidate's probability."""
        return max(self.added.value, 0.0) / self.headroom.value

    def prob_with_model(self, model_free_prob: float) -> float:
        """The probability that a node's best candidate is accepted once the model is asked."""
        return min(model_free_prob + headroom(model_free_prob) * self.lift, _MOST_RATE)

    def model_saving(self, costs: list[float], guess_cost: float, later_guess_cost: float) -> float:
        """The cost that the model would save for each token, against the model-free drafters alone."""
        rate = self.model_free_rate.value
        without_model = token_cost(costs, rate, 0.0, 0.0)
        with_model = token_cost(costs, self.prob_with_model(rate), guess_cost, later_guess_cost)
        return without_model - with_model


def headroom(model_free_prob: float) -> float:
    """Return how much a neural drafter could add to the probability of the best model-free candidate.

    That is less than all the remaining probability: where a confident lookup fails, the model tends to copy too.
    """
    room: float = (1.001 - model_free_prob) ** 1.5
    return room
