"""Images over HTTP, through the official client."""

import anthropic
import openai
import pytest

from foredraft import Generator
from servers import anthropic_client, client_of, valid
from vision import inline, picture, saved, user

PHOTO = picture(50, 37)
URL = inline(PHOTO)["image_url"]["url"]


@pytest.fixture(scope="module")
def served(vision_bundles):
    with Generator(vision_bundles("smolvlm"), threads=1) as generator, client_of(generator) as client:
        yield generator, client


def ask(client, *messages, **fields):
    return client.chat.completions.create(model="m", messages=messages, max_tokens=6, temperature=0, **fields)


def test_every_api_answer_as_python_does(served):
    generator, client = served
    expected = generator.generate([user(PHOTO, "What?")], max_tokens=6, temperature=0)
    other = generator.generate([user(picture(50, 37, 1), "What?")], max_tokens=6, temperature=0)
    assert other.text != expected.text

    reply = valid(ask(client, user(inline(PHOTO), "What?")))
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
        expected.text,
        expected.stats.prompt_tokens,
    )
    chunks = ask(client, user(inline(PHOTO), "What?"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text

    content = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    given = [{"role": "user", "content": content}]
    assert valid(client.responses.create(input=given, max_output_tokens=6, temperature=0)).output_text == expected.text

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
    asked = {"model": "m", "max_tokens": 6, "extra_body": {"temperature": 0}}
    message = anthropic_client(client).messages.create(messages=[user(block, "What?")], **asked)
    assert valid(message).content[0].text == expected.text
    with pytest.raises(anthropic.BadRequestError, match="no other is fetched"):
        linked = {"type": "image", "source": {"type": "url", "url": f"{client.base_url}models"}}
        anthropic_client(client).messages.create(messages=[user(linked)], **asked)


def test_the_next_turn_reuses_the_image_and_no_other(served):
    _, client = served
    first = ask(client, user(inline(picture(50, 37, 2)), "What?"))
    rest = {"role": "assistant", "content": first.choices[0].message.content}, user("Why?")
    reused = [ask(client, user(inline(picture(50, 37, seed)), "What?"), *rest).usage for seed in (3, 2)]
    assert reused[0].prompt_tokens_details.cached_tokens < 20
    assert reused[1].prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1  # the template differs


def test_a_tool_may_return_an_image(served):
    _, client = served
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}

    def tokens(*output):
        items = [{"role": "user", "content": "Look."}, call, {"type": "function_call_output", "call_id": "c"}]
        items[-1]["output"] = [{"type": "input_text", "text": "Here"}, *output]
        return client.responses.create(input=items, max_output_tokens=1).usage.input_tokens

    assert tokens({"type": "input_image", "image_url": URL}) > tokens() + 90


def test_a_photo_of_several_megabytes_fits_the_default_body(served):
    content = saved(picture(1200, 900), "BMP")
    assert len(content) > 3e6 and ask(served[1], user(inline(content))).usage.prompt_tokens > 90


def test_no_file_is_read_and_no_url_is_fetched(served, tmp_path):
    _, client = served
    (path := tmp_path / "photo.png").write_bytes(saved(PHOTO))
    urls = str(path), path.as_uri(), f"{client.base_url}models"
    parts = [{"type": "image", "image": str(path)}, *({"type": "image_url", "image_url": {"url": u}} for u in urls)]
    for part in (*parts, {"type": "image_url", "image_url": str(path)}):
        with pytest.raises(openai.BadRequestError, match="data:image/jpeg;base64"):
            ask(client, user(part))
        with pytest.raises(openai.BadRequestError):
            client.post("/../tokenize", body={"messages": [user(part)]}, cast_to=object)
    for part in ({"image_url": str(path)}, {"file_id": "f"}):
        with pytest.raises(openai.BadRequestError, match="data:"):
            client.responses.create(input=[{"role": "user", "content": [{"type": "input_image", **part}]}])
    with pytest.raises(openai.BadRequestError, match="cut short"):
        ask(client, user(inline(saved(PHOTO)[:-50])))
    assert ask(client, user(inline(PHOTO))).usage.completion_tokens
