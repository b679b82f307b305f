"""How far a bundle's target is from its checkpoint in float32 under transformers, on the bundle's own answers."""

import torch
from transformers import AutoModelForCausalLM
from workload import TARGET, arguments, load_prompts

from foredraft import Generator


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--checkpoint", default=TARGET, help="what the bundle's target was exported from")
    args = parser.parse_args()
    reference = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)

    divergences, agreements = [], []
    with Generator(args.bundle, threads=args.threads) as generator, torch.inference_mode():
        for task, prompt in load_prompts(args):
            answer = generator.generate(prompt, max_tokens=args.max_tokens, temperature=0).token_ids
            ids = prompt + answer[:-1]
            ours = torch.from_numpy(generator.logits(ids)[-len(answer) :]).double().log_softmax(-1)
            exact = reference(torch.tensor([ids]), logits_to_keep=len(answer)).logits[0].double().log_softmax(-1)
            divergences.append((exact.exp() * (exact - ours)).sum(-1))
            agreements.append(exact.argmax(-1) == ours.argmax(-1))
            print(f"{task}: {len(answer)} tokens, KL {divergences[-1].mean():.4f}", flush=True)

    divergence, agreement = torch.cat(divergences), torch.cat(agreements).double()
    print(f"Mean KL(fp32 || bundle): {divergence.mean():.4f} nats over {len(divergence)} tokens")
    print(f"Same top token: {agreement.mean():.1%}")


if __name__ == "__main__":
    main()
