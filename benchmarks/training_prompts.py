"""Write the prompts that the drafter in docs/drafters.md was distilled on, as JSON Lines.

    python benchmarks/training_prompts.py NLTK_DATA/corpora > prompts.jsonl

Questions, German sentences and news come from NLTK's `qc` (Li and Roth), `comtrans` and `abc` corpora, which are at
https://www.nltk.org/nltk_data/. The rest are templates.
"""

import json
import random
import re
import sys
from pathlib import Path

COUNT = 4000
NAMES = [
    *["Ada", "Ben", "Carla", "Dev", "Elif", "Femi", "Grace", "Hugo", "Ines", "Jun"],
    *["Kira", "Liam", "Mona", "Noah", "Olga", "Pablo", "Rosa", "Sam", "Tara", "Victor"],
]
THINGS = [
    *["apples", "books", "coins", "cookies", "eggs", "marbles", "pencils"],
    *["shirts", "stamps", "stickers", "tickets", "flowers", "bottles", "chairs"],
]
SUMS = [
    "{p} has {a} {t} and buys {b} more. Then {p} gives {c} to {q}. How many {t} are left?",
    "A shop sells {t} for ${c} each. {p} buys {b} of them and pays with ${a}0. How much change does {p} get?",
    "{p} makes {b} {t} an hour, and works {c} hours a day. How many {t} does {p} make in {a} days?",
    "{p} has {c} times as many {t} as {q}, who has {b}. How many do they have together?",
    "There are {a} boxes of {b} {t}. {c}0% of the {t} are sold. How many remain?",
    "{p} drives at {a} miles per hour for {c} hours, and then at {b} for one more. How far is that in total?",
    "{p} is {b} years older than {q}. In {c} years {q} will be {a}. How old is {p} now?",
    "{p} earns ${a} a week and spends half of it on {t}. How much has {p} saved after {b} weeks?",
    "A garden is {a} feet long and {b} feet wide. A fence costs ${c} a foot. What does it cost to fence it?",
    "Solve {c}x + {b} = {a} for x, step by step.",
]
ESSAYS = [
    "Write a short story that begins with this headline: {}",
    "Draft an email to a colleague about this news: {}",
    "You are a teacher. Explain to your class what this means: {}",
    "List the advantages and drawbacks, given that: {}",
    "Write a blog post with the title '{}'.",
    "What might be the causes and consequences of the following? {}",
]
JOBS = [
    "sorts",
    "reverses",
    "counts the items of",
    "removes duplicates from",
    "searches",
    "validates",
    "prints",
    "sums",
]
DATA = ["a list", "a string", "a binary tree", "a matrix", "a CSV file", "a dictionary", "a linked list", "a queue"]
LANGUAGES = ["Python", "Python", "JavaScript", "Java", "C++"]


def main():
    corpora, pick = Path(sys.argv[1]), random.Random(0)

    def read(name):
        return (corpora / name).read_text("latin-1")

    def untokenized(text):
        return re.sub(r" ([,.?!:;]|'s)", r"\1", re.sub(r"`` ?| ?''", '"', text))

    questions = [untokenized(line.split(" ", 1)[1]) for line in read("qc/train.txt").splitlines()]
    german = [untokenized(line) for line in read("comtrans/alignment-de-en.txt").splitlines()[::3] if len(line) > 60]
    stories = [
        story.strip().splitlines() for name in ("science", "rural") for story in read(f"abc/{name}.txt").split("\n\n")
    ]
    stories = [[line.strip() for line in story] for story in stories if len(story) > 5]

    def passage():
        title, *lines = pick.choice(stories)
        return title, " ".join(lines[: pick.randint(4, 8)])

    def arithmetic():
        p, q = pick.sample(NAMES, 2)
        numbers = {"a": pick.randint(20, 90), "b": pick.randint(3, 19), "c": pick.randint(2, 9)}
        return pick.choice(SUMS).format(p=p, q=q, t=pick.choice(THINGS), **numbers)

    kinds = {
        lambda: pick.choice(questions): 32,
        lambda: pick.choice(ESSAYS).format(passage()[0]): 20,
        arithmetic: 14,
        lambda: f"Write a {pick.choice(LANGUAGES)} function that {pick.choice(JOBS)} {pick.choice(DATA)}.": 5,
        lambda: pick.choice(["Translate into English: ", "What is this German in English? "]) + pick.choice(german): 15,
        lambda: pick.choice(["Give a summary of this article. ", "Sum up the text.\n"]) + passage()[1]: 8,
        lambda: "{1}\nWhat does the text say about this? {0}".format(*passage()): 6,
    }
    for make in pick.choices(list(kinds), list(kinds.values()), k=COUNT):
        print(json.dumps({"prompt": make()}))


if __name__ == "__main__":
    main()
