"""A tiny multimodal model of each family, pictures to show it, and what transformers makes of both."""

import base64
import copy
import functools
import io
import json
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

from families import from_config, tiny_config
from support import byte_tokenizer, edit_json, save_checkpoint, together

VOCABULARY = 288
_TILE_NAMES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_SPECIAL = ["<image>", "<boi>", "<eoi>", "<video>", "<fake_token_around_image>", "<global-img>", *_TILE_NAMES]
_SPECIAL += ["<end_of_utterance>"]
IMAGE, BOI, EOI, VIDEO = range(265, 269)
PAD = 7

# Random weights would soon write a placeholder, which transformers takes for another image.
OPTIONS = {"max_tokens": 8, "logprobs": 8, "logit_bias": {IMAGE: -100, VIDEO: -100}, "temperature": 0}

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<eot>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _ENCODER | {"image_size": 26, "patch_size": 4}  # which leaves two pixels over, as SmolVLM's 2.2B has six
_QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
_QWEN |= {"num_position_embeddings": 25}
_QWEN_PROCESSING = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 40 * 64}}
_GEMMA4 = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
_GEMMA4_TOKENS = {"boi_token_id": BOI, "eoi_token_id": EOI, "image_token_id": IMAGE, "video_token_id": VIDEO}
_GEMMA4_PROCESSING = {"patch_size": 2, "max_soft_tokens": 70}


def _family(text, vision, processor, processing, marker="<image>", text_changes=(), **outer):
    return SimpleNamespace(**locals())


def _qwen(text, **vision):
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": BOI}
    return _family(text, _QWEN | vision, "Qwen2VL", _QWEN_PROCESSING, "<boi><image><eoi>", **tokens)


def _gemma4(text, vision, **text_changes):
    text_changes["pad_token_id"] = PAD
    return _family(text, vision, "Gemma4", _GEMMA4_PROCESSING, text_changes=text_changes, **_GEMMA4_TOKENS)


VISION = {
    "gemma3": _family(
        "gemma3_text",
        _ENCODER | {"image_size": 36, "patch_size": 2, "vision_use_head": False},
        "Gemma3",
        {"size": {"height": 36, "width": 36}},
        "<boi>",
        mm_tokens_per_image=81,  # more than the CPU's usual pass
        boi_token_index=BOI,
        eoi_token_index=EOI,
        image_token_index=IMAGE,
    ),
    "gemma4": _gemma4("gemma4_text", _GEMMA4 | {"standardize": True}, use_bidirectional_attention="vision"),
    "gemma4, causal": _gemma4("gemma4_text", _GEMMA4 | {"use_clipped_linears": True}),
    "gemma4_unified": _gemma4(
        "gemma4_unified_text", {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80}
    ),
    "qwen3_5": _qwen("qwen3_5_text"),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text"),
    "qwen3_vl": _qwen("qwen3_vl_text", deepstack_visual_indexes=[1, 0]),
    "smolvlm": _family(
        "llama",
        _SIGLIP,
        "SmolVLM",
        {"size": {"longest_edge": 78}, "max_image_size": {"longest_edge": 26}},
        image_token_id=IMAGE,
        scale_factor=2,
        pad_token_id=None,
    ),
}


def picture(width, height, seed=0):
    """Blurred noise, so that it has something at every scale."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 3 + 1, width // 3 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def inline(image, **more):
    """As the content part that the server takes too."""
    content = image if isinstance(image, bytes) else saved(image)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"} | more,
    }


def user(*parts):
    """A message of texts, images and ready parts."""

    def as_part(part):
        kind = "text" if isinstance(part, str) else "image"
        return part if isinstance(part, dict) else {"type": kind, kind: part}

    return {"role": "user", "content": [*map(as_part, parts)]}


@functools.cache
def tokenizer():
    """Like Gemma's, it has a token for two line ends, so an image's margin joins the text before it."""
    fields = json.loads(byte_tokenizer().to_str())
    fields["model"]["vocab"]["ĊĊ"] = fields["model"]["vocab"].pop("an")
    fields["model"]["merges"] = [["Ċ", "Ċ"] if pair == ["a", "n"] else pair for pair in fields["model"]["merges"]]
    made = type(byte_tokenizer()).from_str(json.dumps(fields))
    made.add_special_tokens(_SPECIAL)
    return made


@functools.cache
def tiny_multimodal(name, ties=True):
    """Without `ties`, as in `tiny_family`."""
    family = VISION[name]
    changes = {"vocab_size": VOCABULARY, "max_position_embeddings": 1024, **dict(family.text_changes)}
    text = tiny_config(family.text, **changes).to_dict()
    if text.get("hidden_size_per_layer_input"):
        text["vocab_size_per_layer_input"] = VOCABULARY
    if not ties:
        text |= dict.fromkeys(text.keys() & {"num_experts_per_tok", "top_k_experts"}, text.get("num_experts"))
    vision = copy.deepcopy(family.vision) | {"initializer_range": 0.15}
    config = transformers.AutoConfig.for_model(
        name.partition(",")[0], text_config=text, vision_config=vision, initializer_range=0.15, **family.outer
    )
    model = from_config(config, transformers.AutoModelForImageTextToText)
    for key, tensor in model.state_dict().items():  # transformers starts these at values that hide a mix-up
        if key.endswith(("mm_input_projection_weight", "position_embedding_table", "pos_embedding", "std_bias")):
            tensor.normal_(0, 0.3)
        elif key.endswith("std_scale"):
            tensor.uniform_(0.5, 2)
        elif key.endswith(("input_min", "output_max")):
            tensor.fill_(1.5 if key.endswith("max") else -1.5)
    return model


def text_model(name):
    """A language model of the same shape, for which to make a drafter."""
    return from_config(tiny_multimodal(name).config.text_config)


def image_processor(name):
    family = VISION[name]
    return getattr(transformers, f"{family.processor}ImageProcessorPil")(**copy.deepcopy(family.processing))


def template(name):
    return _TEMPLATE.replace("MARKER", VISION[name].marker)


def save_multimodal(folder, name, ties=True):
    save_checkpoint(folder, tiny_multimodal(name, ties), tokenizer())
    edit_json(folder / "tokenizer_config.json", chat_template=template(name))
    image_processor(name).save_pretrained(folder)
    return folder


def _expansions(name, inputs, count):
    """The text for each image, by transformers' own processor. Most of those can't be made without torchvision."""
    from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
    from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
    from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

    kind = VISION[name].processor
    if kind == "Gemma3":
        return [f"\n\n<boi>{'<image>' * VISION[name].outer['mm_tokens_per_image']}<eoi>\n\n"] * count
    tokens = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "global_image_tag": "<global-img>"}
    own = SimpleNamespace(
        **tokens, fake_image_token="<fake_token_around_image>", image_seq_len=9, image_processor=image_processor(name)
    )
    processor = {"Gemma4": Gemma4Processor, "Qwen2VL": Qwen3VLProcessor, "SmolVLM": Idefics3Processor}[kind]
    return [processor.replace_image_token(own, inputs, index) for index in range(count)]


def reference_inputs(name, messages):
    """transformers' prompt ids, and the model's inputs for the images."""
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), bos_token="<s>")
    text = fast.apply_chat_template(messages, chat_template=template(name), tokenize=False, add_generation_prompt=True)
    inputs = {}
    if images:
        more = {"return_row_col_info": True} if name == "smolvlm" else {}
        inputs = dict(image_processor(name)([images], return_tensors="pt", **more))
        pieces = text.split("<boi>" if name == "gemma3" else "<image>")
        text = "".join(map("".join, zip(pieces, [*_expansions(name, inputs, len(images)), ""], strict=True)))
    if name == "gemma4_unified" and images:
        inputs = _in_whole_cells(inputs["pixel_values"], inputs["image_position_ids"])
    kept = inputs.keys() - {"rows", "cols", "num_crops", "num_soft_tokens_per_image"}
    return fast.encode(text, add_special_tokens=False), {key: inputs[key] for key in kept}


def _in_whole_cells(patches, positions):
    """As Gemma 4 12B's processor gives them, which needs torchvision: the same pixels, in squares of 3 x 3 patches."""
    cells = torch.zeros(len(patches), patches.shape[1] // 9, 3, 2, 3, 2, 3)
    places = torch.full((*cells.shape[:2], 2), -1)
    for image, own in enumerate(positions.tolist()):
        across = (max(x for x, _ in own) + 1) // 3
        for (x, y), patch in zip(own, patches[image], strict=True):
            if x >= 0:
                cells[image, y // 3 * across + x // 3, y % 3, :, x % 3] = patch.reshape(2, 2, 3)
                places[image, y // 3 * across + x // 3] = torch.tensor([x // 3, y // 3])
    return {"pixel_values": cells.flatten(2), "image_position_ids": places}


def reference_logprobs(name, messages, answer=(), model=None):
    """After each token of the prompt and the answer."""
    ids, inputs = reference_inputs(name, messages)
    tokens = torch.tensor([[*ids, *answer]])
    if inputs and name != "smolvlm":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (tokens == IMAGE).long()
    model = model or tiny_multimodal(name)
    if inputs and name == "gemma4_unified":
        # Its `forward` lets an image's rows see each other in every layer. These masks, which are the model's by its
        # own documentation, do so in sliding layers only.
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, torch.zeros(*tokens.shape, 1), None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.inference_mode():
        return model(tokens, **inputs, use_cache=False).logits[0].log_softmax(1).numpy()


def difference(name, messages, result, model=None):
    """The largest from transformers, among the log probabilities that came with the result."""
    expected = reference_logprobs(name, messages, result.token_ids[:-1], model)[-len(result.token_ids) :]
    pairs = zip(result.logprobs, expected, strict=True)
    return max(abs(logprob - row[token]) for entry, row in pairs for token, logprob in entry.top)


def check_a_conversation(generator, name, ties=True):
    """Returns the largest difference from transformers, through prefill, rejections, a reused prefix and a batch."""
    first, second, third = picture(50, 37), picture(19, 70, 1), picture(9, 8, 2)
    opening = [user("Compare", first, "with", second, "please.")]
    options = OPTIONS | {"speculate": "recycle", "draft_tokens": 3}
    answer = generator.generate(opening, **options)
    chats = [
        [*opening, {"role": "assistant", "content": "Alike."}, user(third, "And this?")],
        [{"role": "user", "content": "No picture at all, but a question that is long enough to have its own pass."}],
        [user("Compare", first, "with", picture(19, 70, 3), "please.")],
    ]
    results = together(generator, [(chat, options) for chat in chats])
    for result in results:
        if isinstance(result, Exception):
            raise result
    assert results[0].stats.reused_tokens >= answer.stats.prompt_tokens - 20
    assert sum(each.stats.drafted - each.stats.accepted for each in (answer, *results)) > 0
    for chat in (opening, *chats):
        assert generator.tokenize(chat) == reference_inputs(name, chat)[0]
    pairs = zip([opening, *chats], [answer, *results], strict=True)
    return max(difference(name, chat, result, tiny_multimodal(name, ties)) for chat, result in pairs)
