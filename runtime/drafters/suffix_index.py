"""Finding the longest earlier occurrence of a text's end."""

Match = tuple[int, int]  # a state of the index, and the length that matches

NO_MATCH = (0, 0)


class SuffixIndex:
    """A suffix automaton. Adding a token takes constant time on average, and at most two states.

    A state stands for the runs of tokens that end at the same places. State 0 is the empty run.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.followers: list[dict[int, int]] = [{}]  # the next token -> its state, the latest to be matched last
        self._longest = [0]  # the length of a state's longest run
        self._shorter = [-1]  # the state of its longest suffix that ends at more places
        self._whole = 0

    def add(self, token: int) -> None:
        followers = self.followers
        longest = self._longest
        shorter = self._shorter
        state = self._whole
        new = len(longest)
        self.tokens.append(token)
        self._whole = new
        followers.append({})
        longest.append(len(self.tokens))
        shorter.append(0)
        while state >= 0 and token not in followers[state]:
            followers[state][token] = new
            state = shorter[state]
        if state < 0:
            return
        followers[state][token] = matched = followers[state].pop(token)
        if longest[matched] == longest[state] + 1:
            shorter[new] = matched
            return
        # Only the shorter runs of `matched` end here too, so they become a state of their own.
        split = len(longest)
        followers.append(followers[matched].copy())
        longest.append(longest[state] + 1)
        shorter.append(shorter[matched])
        shorter[matched] = shorter[new] = split
        while state >= 0 and followers[state].get(token) == matched:
            followers[state][token] = split
            state = shorter[state]

    def match(self) -> Match:
        """The state and length of the longest suffix that has occurred with a token after it."""
        return self._followed(self._whole, len(self.tokens))

    def extend(self, match: Match, token: int) -> Match:
        """Return the match that `match` would become after one more `token`, without changing the index."""
        state, length = match
        while state and token not in self.followers[state]:
            state = self._shorter[state]
            length = self._longest[state]
        if token not in self.followers[state]:
            return NO_MATCH
        return self._followed(self.followers[state][token], length + 1)

    def _followed(self, state: int, length: int) -> Match:
        if state and not self.followers[state]:  # only the text's very end has nothing after it
            state = self._shorter[state]
            return state, self._longest[state]
        return state, length
