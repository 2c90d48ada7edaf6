"""Edge attribution on GPT-2, beside its plain passes and beside TransformerLens."""

import argparse
from functools import partial
from itertools import islice, permutations

import torch
from transformer_lens import TransformerBridge
from transformer_lens.tools.analysis import attribution_patching as peer
from workload import DEVICE, in_turns, load_model, timed

import headwise as hw
from headwise import circuits, probes

NAME = "openai-community/gpt2"
TEXT = "When {} and {} went to the store, {} gave a drink to"
NAMES = ["John", "Mary", "Tom", "Anna", "Paul", "Sarah", "James", "Lucy", "Mark", "Alice"]


def compare(lens: hw.Lens, bridge: TransformerBridge, count: int, rounds: int) -> None:
    """The pairs differ from their second token on, so almost no prefix is shared."""
    people = list(islice(permutations(NAMES, 3), 0, 11 * count, 11))
    clean = [
        lens.prompt(TEXT.format(a, b, a), target=f" {b}", against=f" {a}") for a, b, _ in people
    ]
    corrupt = [lens.prompt(TEXT.format(c, b, a)) for a, b, c in people]
    ids = [
        torch.stack([p.without_target().ids for p in side]).to(DEVICE) for side in (clean, corrupt)
    ]
    answers = torch.tensor([[p.against, p.token_ids[-1]] for p in clean], device=DEVICE)
    model = lens.model.requires_grad_(False)

    def plain() -> None:
        with torch.no_grad():
            model(ids[1], logits_to_keep=1, use_cache=False)
        x = model.get_input_embeddings()(ids[0]).requires_grad_()
        logits = model(inputs_embeds=x, logits_to_keep=1, use_cache=False).logits[:, -1]
        torch.autograd.grad(logits.gather(1, answers).diff().sum(), x)

    def theirs() -> None:
        """It calls the metric on each pair's two runs in turn."""
        own, config = iter(answers.repeat_interleave(2, 0)), peer.EdgeAttributionConfig("edge")
        peer.attribution_patch(bridge, *ids, lambda x: x[0, -1, next(own)].diff()[0], config)

    def ours(method: str = "eap") -> None:
        circuits.edges(lens, clean, corrupt, probes.LogitDiff(), method=method, progress=False)

    def on_stock_products() -> None:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            ours()

    ours()  # the first call on a model also proves that its graph is exact
    jobs = {
        "Two passes and a backward pass": plain,
        "EAP": ours,
        "EAP on PyTorch's own products": on_stock_products,
        "EAP-IG": partial(ours, "eap-ig"),
    }
    print(f"{count} pair(s) of {ids[0].shape[1]} tokens:")
    floor, *own, _ = in_turns({n: partial(timed, job) for n, job in jobs.items()}, rounds).values()
    (slow,) = in_turns(
        {"TransformerLens": partial(timed, theirs)}, max(1, rounds // count)
    ).values()
    for seconds in own:
        print(f"  {seconds / floor:.2f}x the passes, and {slow / seconds:.0f}x as fast as the peer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--rounds", type=int, default=3)
    options, lens = parser.parse_args(), hw.Lens(*load_model(NAME))
    bridge = TransformerBridge.boot_transformers(NAME, device=DEVICE).eval().requires_grad_(False)
    bridge.original_model.get_input_embeddings().weight.requires_grad_()
    for count in options.pairs:
        compare(lens, bridge, count, options.rounds)


if __name__ == "__main__":
    main()
