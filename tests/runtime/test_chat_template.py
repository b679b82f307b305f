"""Chat templates, against transformers' rendering of the same checkpoint."""

import pytest
import transformers

from foredraft import ForedraftError, Generator
from foredraft.runtime.text.tokenizer import Tokenizer
from support import BOS, HELLO, byte_tokenizer, edit_json, make_bundle, pipeline

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind"},
    {"role": "user", "content": "Dobrý den"},
    {"role": "assistant", "content": "Ahoj"},
    {"role": "user", "content": "?"},
]
TOOLS = [{"type": "function", "function": {"name": "počasí", "description": "a < b", "parameters": {}}}]
FEATURES = """{{ bos_token }}{{ strftime_now("%Y") }}{{ eos_token }}{{ pad_token is defined }}
{% if tools %}
    {{ tools | tojson }}{{ tools[0].function | tojson(indent=1, sort_keys=True) }}
{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% if message.role == "assistant" %}
        {% generation %}{{ message.content }}!{% endgeneration %}
    {% else %}
        {{- message.content | trim }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt and enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}
"""


def prompt_ids(bundle, messages, **options):
    with Generator(bundle) as generator:
        return pipeline(generator).request(messages, options).tokens


@pytest.mark.parametrize("place", ["config", "file", "named list", "named files"])
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "template_variables": {"enable_thinking": False}}])
def test_the_same_ids_as_transformers(checkpoint, tmp_path, place, options):
    config = checkpoint / "tokenizer_config.json"
    edit_json(config, eos_token={"__type": "AddedToken", "content": "</s>"})
    if place == "config":
        edit_json(config, chat_template=FEATURES)
    elif place == "named list":
        named = {"default": FEATURES, "tool_use": f"tools: {FEATURES}"}
        edit_json(config, chat_template=[{"name": name, "template": text} for name, text in named.items()])
    else:
        (checkpoint / "chat_template.jinja").write_bytes(FEATURES.replace("\n", "\r\n").encode())
    if place == "named files":
        (checkpoint / "additional_chat_templates").mkdir()
        (checkpoint / "additional_chat_templates" / "tool_use.jinja").write_text(f"tools: {FEATURES}")

    expected = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        MESSAGES, tools=options.get("tools"), add_generation_prompt=True, **options.get("template_variables", {})
    )["input_ids"]
    assert prompt_ids(make_bundle(tmp_path / "out", checkpoint), MESSAGES, **options) == expected
    assert expected.count(BOS) == 1


CALLS = """{% for m in messages %}[{{ m.role }} {{ m.thinking }} {{ m.reasoning_content }}]
{% if m.role == "tool" and m.content is not string %}{{ m.content | tojson }}{% else %}{{ m.content }}{% endif %}
{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}
{% endfor %}"""


@pytest.mark.parametrize(
    "said", [{}, {"content": None}, {"content": "", "reasoning": "Ask."}, {"thinking": "Hm."}], ids=str
)
@pytest.mark.parametrize("result", ["12 °C", {"degrees": 12}, 12, [1, {"a": None}]], ids=str)
def test_tool_calls_and_their_results_render_as_in_transformers(checkpoint, tmp_path, said, result):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=CALLS)
    call = {"type": "function", "function": {"name": "počasí", "arguments": {"city": "Brno"}}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call], **said}, {"role": "tool", "content": result}]
    expected = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(messages, tools=TOOLS)
    assert prompt_ids(make_bundle(tmp_path / "out", checkpoint), messages, tools=TOOLS) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "refused these messages"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("ok\n{% if %}", "malformed at line 2"),
        ("{{ '' }}", "0 tokens"),
        (None, "no chat template.*--raw"),
    ],
)
def test_a_template_that_fails_is_explained_and_raw_text_still_works(checkpoint, tmp_path, template, message):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    with Generator(make_bundle(tmp_path / "out", checkpoint)) as generator:
        with pytest.raises(ForedraftError, match=message):
            generator.generate(HELLO)
        assert len(generator.generate("a", max_tokens=2).token_ids) == 2


def test_variables_cannot_replace_the_messages(generator):
    with pytest.raises(ForedraftError, match="can't set 'messages'"):
        generator.generate(HELLO, template_variables={"messages": []})


def test_content_in_text_parts_is_joined_for_a_template_that_takes_strings(bundles):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
    assert prompt_ids(bundles["fp32"], parts) == prompt_ids(bundles["fp32"], HELLO)
    for role in ("user", "tool"):
        with pytest.raises(ForedraftError, match="has an image, and this bundle reads only text"):
            prompt_ids(bundles["fp32"], [{"role": role, "content": [{"type": "image_url", "image_url": "a.png"}]}])
    with pytest.raises(ForedraftError, match=r"Message 0.*only text and images"):
        prompt_ids(bundles["fp32"], [{"role": "user", "content": [{"type": "file", "file": "a.pdf"}]}])


def test_truncation_and_padding_saved_in_a_tokenizer_are_ignored():
    saved = byte_tokenizer()
    saved.enable_truncation(4)
    saved.enable_padding(length=20)
    assert len(Tokenizer(saved.to_str(), "test").encode("abcdefgh", add_special_tokens=False)) == 8
