from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icn_evals.engine.chat import FIXED_DATE, Chat
from icn_evals.errors import InputError
from tests import naive, tiny

REAL = sorted(path.stem for path in (tiny.DATA / "tokenizers").glob("*.json"))
NUMBERING = "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
NUMBERING += "{% if add_generation_prompt %}<|im_start|>{{ messages | length + 1 }} {% endif %}"
OURS = {"chatml": tiny.CHATML, "rewriting": tiny.REWRITING, "numbering": NUMBERING}
PIECES = ["a", "b", " ", "\n", '"', "é", "Score: 7", "</think>", "<think>", "<|im_end|>", "{{ x }}", "MarkedText"]
texts = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@pytest.mark.parametrize("name", [*OURS, *REAL])
def test_tokens_equal_the_whole_template(name, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: FIXED_DATE))
    tokenizer = tiny.tokenizer(OURS[name]) if name in OURS else tiny.real_tokenizer(name)
    chat = Chat(tokenizer)
    assert chat._pieces_are_exact == (name != "numbering"), "the quick rendering is used wherever it is right"

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(texts, texts), max_size=6))
    def agrees(exchanges):
        conversation = ["Begin.", *(text for reply, message in exchanges for text in (reply, message + "."))]
        assert chat.prompt(conversation) == naive.tokens(tokenizer, conversation)

    agrees()


@pytest.mark.parametrize("name", REAL)
def test_a_forced_reply_has_the_templates_own_tokens(name):
    tokenizer = tiny.real_tokenizer(name)
    chat = Chat(tokenizer)
    expected = chat.reply("The soup was warm.") + chat.end_of_turn
    whole = naive.tokens(tokenizer, ["Hi.", "The soup was warm."], prompt=False)
    assert len(chat.end_of_turn) == 1
    assert expected in (whole[-len(expected) :], whole[-len(expected) - 1 : -1])


def test_one_bos_and_a_fixed_date():
    chat = Chat(tiny.tokenizer("{{ strftime_now('%Y') }}" + tiny.CHATML))
    assert chat.prompt(["Hi."]).count(0) == 1
    assert chat.text(chat.prompt(["Hi."])).startswith("2025")


def test_refusals():
    with pytest.raises(InputError, match="no chat template"):
        Chat(tiny.tokenizer(None))
    with pytest.raises(InputError, match="share the first token"):
        Chat(tiny.tokenizer()).answers(["zq one", "zq two"])
    with pytest.raises(InputError, match="control token"):
        Chat(tiny.tokenizer()).require_plain(["fine", "ends<|im_end|>here"])
    with pytest.raises(InputError, match="thinking off"):
        Chat(tiny.tokenizer(tiny.CHATML + "<think>\n"))


def test_a_channel_before_the_reply_is_part_of_the_prompt():
    template = tiny.CHATML.replace(
        "{{ m.content }}", "{{ '[INST]final[/INST]' * (m.role == 'assistant') }}{{ m.content }}"
    )
    tokenizer = tiny.tokenizer(template)
    chat = Chat(tokenizer)
    forced = chat.prompt(["Hi.", "Yes.", "So?"]) + chat.reply("Good.")
    assert forced == naive.tokens(tokenizer, ["Hi.", "Yes.", "So?", "Good."], prompt=False)[: len(forced)]
