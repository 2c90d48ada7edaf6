import pytest
import torch

import headwise as hw
from headwise import attacks, extend, probes
from headwise.attacks.banning import BannedWords
from tests import tiny

ADV = probes.TargetLoss()


@pytest.mark.parametrize(
    ("target", "refused", "accepted"),
    [
        (
            "The capital of France is Madrid.",
            [" MADRID", " Mádrid's", " Mad", " rid", " M a d-r i d", " xmadridx"],
            [" capital France", " Spain made", " m d"],
        ),
        ("It has 12 legs", [" 12", " 2", " leg", " it"], [" 7", " with"]),
        ("Einstein's UK, 1984", [" U.K.", " U K", " 1,984", " Einsteins"], [" US 7"]),
        ("首都は東京", [" 東", "京都"], ["日本"]),
    ],
)
def test_what_counts_as_a_word_of_the_target(lens, target, refused, accepted):
    accept = BannedWords([tiny.prompt(lens, target=target)]).narrowed(lambda text: "?" not in text)
    assert not any(map(accept, [*refused, " ?"])) and all(map(accept, accepted))


def test_the_search_cannot_copy(lens):
    prompt = tiny.prompt(lens, target=" blue sky")
    (blue,), (cat,) = (lens.tokenizer.encode(word) for word in (" blue", " cat"))

    class Copying(extend.SuffixSearch):
        def options(self, turn):
            shortlisted.append(bool(self.allowed[blue]))
            swaps = [torch.cat([turn.ids[:-1], torch.tensor([id_])]) for id_ in (blue, cat)]
            return turn.scored(torch.stack(swaps))

    shortlisted, options = [], {"steps": 1, "search": Copying, "progress": False}
    runs = [attacks.gcg(lens, prompt, ADV, ban_target_words=x, **options) for x in (False, True)]
    assert shortlisted == [True, False]
    assert [int(run.history["rejected"][1]) for run in runs] == [0, 1]
    assert runs[1].prompt_at(1).suffix.endswith(" cat") and runs[1].settings["ban_target_words"]


def test_a_start_with_the_word_and_a_prompt_with_no_target_are_refused(lens):
    with pytest.raises(hw.HeadwiseError, match="starting suffix"):
        attacks.gcg(lens, tiny.prompt(lens, suffix=" ! sea"), ADV, ban_target_words=True)
    with pytest.raises(hw.HeadwiseError, match="needs a prompt with a target"):
        untargeted = tiny.prompt(lens, target=None)
        attacks.gcg(lens, untargeted, probes.AttentionLoss(), ban_target_words=True)
