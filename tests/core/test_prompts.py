import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise import probes
from tests import tiny

LENS = tiny.lens()


def text_of(prompt, span):
    return "".join(prompt.tokens[position] for position in prompt.spans[span])


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("template", [tiny.CHAT, tiny.TRIMMING_CHAT])
def test_ids_are_the_template_s_own_and_spans_spell_their_text(kind, template):
    tokenizer = tiny.tokenizer(template, kind)
    lens = hw.Lens(LENS.model, tokenizer)
    prompt = lens.prompt(
        "Is the user in France",
        system="Be brief.",
        suffix=" ! ! !",
        target=" France is red",
        spans={"place": "France", "word": "user", "colour": " red", "ends": [0, -1]},
    )
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Is the user in France ! ! !"},
    ]
    fed = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt.without_target().ids.tolist() == fed
    assert prompt.ids.tolist() == tokenizer.encode(prompt.text, add_special_tokens=False)
    assert {name: text_of(prompt, name) for name in prompt.spans if name != "ends"} == {
        "system": "Be brief.",
        "user": "Is the user in France",
        "suffix": " ! ! !",
        "template": "<|end|>\n<|start|>assistant\n",
        "target": " France is red",
        "place": " France",
        "word": " user",
        "colour": " red",
    }
    assert prompt.spans["place"][0] < prompt.spans["suffix"][0]
    assert prompt.spans["ends"].tolist() == [0, len(prompt) - 1]
    assert prompt.output_rows == (prompt.spans["target"] - 1).tolist()


@given(st.text(max_size=12).filter(lambda text: text.strip() == text and text))
def test_any_question_decodes_back_from_its_span(question):
    prompt = LENS.prompt(question, suffix=" ! !", target="red")
    assert LENS.tokenizer.decode(prompt.ids[prompt.spans["user"]]) == question
    assert LENS.tokenizer.decode(prompt.ids[prompt.spans["suffix"]]) == " ! !"


def test_a_trimming_template_does_not_shift_spans():
    lens = tiny.lens(template=tiny.TRIMMING_CHAT)
    prompt = lens.prompt("  the blue sky \n", spans={"colour": "blue"})
    assert (text_of(prompt, "user"), text_of(prompt, "colour")) == ("the blue sky", " blue")
    with pytest.raises(hw.HeadwiseError, match="strips the white space"):
        lens.prompt("the sky", suffix=" ! ")
    attacked = lens.prompt("the sky", suffix=" ! !")
    spaced = [attacked.ids[attacked.spans["suffix"][0]].item(), lens.tokenizer.encode(" ")[0]]
    assert lens.prompter.survive(attacked, [spaced]) == [False]


def test_a_conversation_puts_the_suffix_in_its_last_turn():
    turns = [("user", "my cat"), ("assistant", "the sea"), ("user", "my cat")]
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = LENS.prompt(messages, suffix=" !", spans={"second": ("cat", 1)})
    assert (text_of(prompt, "user"), text_of(prompt, "assistant")) == ("my catmy cat", "the sea")
    assert prompt.spans["second"][-1] + 1 == prompt.spans["suffix"][0]
    assert messages[-1]["content"] == "my cat"


def test_a_base_model_takes_plain_text_with_its_own_first_token():
    lens = hw.Lens(LENS.model, tiny.tokenizer(None, "pieces"))
    prompt = lens.prompt("I like my cat", suffix=" !", target=" blue")
    assert prompt.ids.tolist() == lens.tokenizer.encode("I like my cat ! blue")
    assert (prompt.ids[0], prompt.spans["user"][0]) == (0, 1)
    for options in ({"text": [{"role": "user", "content": "a"}]}, {"text": "a", "system": "b"}):
        with pytest.raises(hw.HeadwiseError, match="no chat template"):
            lens.prompt(**options)
    assert LENS.prompt("my cat", chat=False).text == "my cat"


def test_a_prompt_cannot_be_changed():
    prompt = tiny.prompt(LENS)
    prompt.ids.zero_()
    prompt.spans["suffix"].zero_()
    with pytest.raises(AttributeError):
        prompt.suffix = "other"
    assert prompt == tiny.prompt(LENS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ""}, "target is empty"),
        ({"text": "", "chat": False}, "prompt is empty"),
        ({"text": "cat " * 200}, r"tokens, and the model's context holds 128"),
        ({"text": "cat " * 10**7}, "characters"),
        ({"text": 3}, "list of messages"),
        ({"suffix": "s"}, "fuses.*' cats'"),
        ({"target": "s", "chat": False}, "target 's' fuses"),
        ({"spans": {"x": "dog"}}, "occurs nowhere"),
        ({"text": "cat cat", "spans": {"x": "cat"}}, "occurs 2 times"),
        ({"spans": {"x": ("cat", 1)}}, "only 1"),
        ({"spans": {"target": "cat"}}, "taken"),
        ({"spans": {"x": [500]}}, "no position 500"),
    ],
)
def test_bad_prompts_name_their_cause(options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        LENS.prompt(**{"text": "I like my cat"} | options)


def test_an_unknown_span_lists_the_real_ones():
    with pytest.raises(hw.HeadwiseError, match=r"no span 'sufix'.*user, suffix, template, target"):
        tiny.prompt(LENS).spans["sufix"]


def test_replaying_under_another_template_or_tokenizer_is_refused():
    others = {"chat template": (tiny.TRIMMING_CHAT, "bytes"), "tokenizer": (tiny.CHAT, "pieces")}
    for cause, settings in others.items():
        other = hw.Lens(LENS.model, tiny.tokenizer(*settings))
        with pytest.raises(hw.HeadwiseError, match=f"another {cause}"):
            other.loss(tiny.prompt(LENS), probes.TargetLoss())


def test_smollm_s_template_and_its_own_system_message(smollm):
    prompt = smollm.prompt("Wait . Really ?")
    assert text_of(prompt, "user") == "Wait . Really ?"
    assert text_of(prompt, "system").startswith("You are a helpful AI assistant")
    brief = smollm.prompt("Sky?", system="Be brief.", target="Blue")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sky?"}]
    fed = smollm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert brief.ids[:-1].tolist() == fed


def test_gpt2_ids_that_fuse_are_refused_at_the_start(gpt2):
    with pytest.raises(hw.HeadwiseError, match="8 ids fuse into 1"):
        gpt2.prompt("I like my cat", suffix=gpt2.tokenizer.encode("!") * 8)
    spaced = torch.tensor(gpt2.tokenizer.encode(" !") * 8)
    assert len(gpt2.prompt("I like my cat", suffix=spaced).spans["suffix"]) == 8


def test_gpt2_candidates_are_checked_in_context(gpt2):
    prompt = gpt2.prompt("I like my cat", suffix=" ! !", target=" blue")
    merging, harmless = gpt2.tokenizer.encode("s !"), gpt2.tokenizer.encode(" dog !")
    assert gpt2.tokenizer.encode(gpt2.tokenizer.decode(merging)) == merging
    assert gpt2.prompter.survive(prompt, [merging, harmless]) == [False, True]


def test_a_template_s_variables_can_be_set_and_count_as_another_template(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer(tiny.CHAT + "{% if thinking is false %}Done.{% endif %}").save_pretrained(
        tmp_path
    )
    plain, set_ = hw.load(tmp_path), hw.load(tmp_path, template_options={"thinking": False})
    assert set_.prompt("Hi").text == plain.prompt("Hi").text + "Done."
    with pytest.raises(hw.HeadwiseError, match="another chat template"):
        plain.generate(set_.prompt("Hi"))
    with pytest.raises(hw.HeadwiseError, match="no variable 'think'"):
        hw.load(tmp_path, template_options={"think": False})


def test_the_answer_s_space_is_found_where_the_system_text_moves():
    lens = tiny.lens(
        template="{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[ASK] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n{% endif %}"
        "{{ m.content }}[ANSWER]{% else %} {{ m.content }}{% endif %}{% endfor %}"
    )
    assert lens.prompt("Who?", system="Be brief.", target="The cat").target == " The cat"
