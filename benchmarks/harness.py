"""lm-evaluation-harness scores a multiple-choice task through the server, and again with transformers.

It fails unless the log-likelihoods agree. It needs `pip install "lm-eval[api]" accelerate`, and a bundle in fp32.
"""

import argparse
from pathlib import Path

import datasets
import lm_eval
from served import serving

from foredraft.engines.bundle.reader import open_bundle

TOLERANCE = 1e-2  # nats, for a whole choice
# The first choice is right.
QUESTIONS = [
    ("What pulls the tides?", ["The moon", "The wind", "Passing ships"]),
    ("How many legs has a spider?", ["Eight", "Six", "Twelve or more"]),
    ("What do bees make?", ["Honey and wax", "Silk", "Milk"]),
    ("Which of these is a prime number?", ["13", "15", "21"]),
    ("In which country is the city of Brno?", ["The Czech Republic (Česko)", "Peru", "Japan (日本)"]),
    ("What does water become below 0 °C?", ["Ice", "Steam", "Salt"]),
    ("Which Python keyword defines a function?", ["def", "func", "let"]),
    ("A baker has 3 trays of 12 rolls, and sells 6 rolls. " * 6 + "How many has she after one such day?", ["30", "9"]),
]


def task() -> dict[str, object]:
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    return {
        "task": "everyday",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def scores(kind: str, **settings: object) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and for each choice its log-likelihood and whether it is the greedy answer."""
    found = lm_eval.simple_evaluate(kind, settings, [task()], batch_size=4, bootstrap_iters=0)
    samples = sorted(found["samples"]["everyday"], key=lambda sample: sample["doc_id"])
    return found["results"]["everyday"]["acc,none"], [each for sample in samples for each in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    bundle = parser.parse_args().bundle
    checkpoint = open_bundle(Path(bundle)).manifest.target.source
    with serving(bundle, "--log-level", "warning") as url:
        accuracy, served = scores("local-completions", model=checkpoint, base_url=f"{url}/completions")
    expected_accuracy, expected = scores("hf", pretrained=checkpoint, dtype="float32", device="cpu")
    pairs = list(zip(served, expected, strict=True))
    worst = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
    same_greedy = sum(ours[1] == theirs[1] for ours, theirs in pairs)
    print(f"Accuracy {accuracy:.3f} through the server, and {expected_accuracy:.3f} with transformers.")
    print(f"{len(pairs)} log-likelihoods differ by at most {worst:.1e}. {same_greedy} agree on being greedy.")
    if worst > TOLERANCE or same_greedy < len(pairs):
        raise SystemExit("They don't agree.")


if __name__ == "__main__":
    main()
