"""Tiny random models of the real architectures, saved as directories that load like any checkpoint."""

import json
import os
import string

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMALL_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONTROL_TOKENS = [
    *("<pad>", "<s>", "</s>", "<image>", "<video>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
]
TOKEN_IDS = {token: index for index, token in enumerate(CONTROL_TOKENS)}
VOCABULARY_SIZE = len(CONTROL_TOKENS) + 256
# Large weights make the answer depend on every token, so that a wrong mask or position changes it.
DECODER_CONFIG = SMALL_SIZES | {"vocab_size": VOCABULARY_SIZE, "num_key_value_heads": 2, "initializer_range": 0.3}
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def build_tokenizer(template=None, **extra):
    tokens = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(CONTROL_TOKENS)
    if template:
        backend.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=[("<s>", 1), ("</s>", 2)]
        )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", **extra
    )


def build_chat_template(image):
    return (
        "{% for message in messages %}user:{% for part in message['content'] %}"
        f"{{% if part['type'] == 'image' %}}{image}{{% else %}}{{{{ part['text'] }}}}{{% endif %}}"
        "{% endfor %}</s>{% endfor %}assistant:"
    )


# As in LLaVA-NeXT's Mistral checkpoint: every image first, and then the text.
IMAGES_FIRST_TEMPLATE = (
    "{% for message in messages %}[INST] {% for part in message['content'] if part['type'] == 'image' %}"
    "{{ '<image>\\n' }}{% endfor %}{% for part in message['content'] if part['type'] == 'text' %}{{ part['text'] }}"
    "{% endfor %} [/INST]{% endfor %}"
)
OPEN_CLIP = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}


def _build_smolvlm(architecture):
    vision = SMALL_SIZES | {"image_size": 512, "patch_size": 64}
    config = getattr(tf, f"{architecture}Config")(
        vision_config=vision,
        text_config=DECODER_CONFIG | SPECIAL_IDS | {"model_type": "llama"},
        image_token_id=TOKEN_IDS["<image>"],
        scale_factor=4,
        pad_token_id=0,
    )
    images = getattr(tf, f"{architecture}ImageProcessor")(max_image_size={"longest_edge": 512})
    video = {"video_processor": tf.SmolVLMVideoProcessor()} if architecture == "SmolVLM" else {}
    processor = getattr(tf, f"{architecture}Processor")(
        images, build_tokenizer(), **video, image_seq_len=4, chat_template=build_chat_template("<image>")
    )
    return getattr(tf, f"{architecture}ForConditionalGeneration")(config), processor


def _build_qwen(architecture):
    vision = {"depth": 2, "num_heads": 4, "hidden_size": 32}
    qwen25_options = {"out_hidden_size": 32, "intermediate_size": 64, "fullatt_block_indexes": [1]}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    config = getattr(tf, f"{architecture}Config")(
        vision_config=vision | ({"embed_dim": 32} if architecture == "Qwen2VL" else qwen25_options),
        text_config=DECODER_CONFIG | SPECIAL_IDS | rope,
        image_token_id=TOKEN_IDS["<|image_pad|>"],
        video_token_id=TOKEN_IDS["<|video_pad|>"],
        vision_start_token_id=TOKEN_IDS["<|vision_start|>"],
        vision_end_token_id=TOKEN_IDS["<|vision_end|>"],
    )
    template = build_chat_template("<|vision_start|><|image_pad|><|vision_end|>")
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 140 * 140})
    processor = getattr(tf, f"{architecture}Processor")(
        images, build_tokenizer(), tf.Qwen2VLVideoProcessor(), chat_template=template
    )
    model = getattr(tf, f"{architecture}ForConditionalGeneration")(config)
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.001, repetition_penalty=1.05)  # as Qwen ships
    return model, processor


def _build_llava(architecture):
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]} if architecture == "LlavaNext" else {}
    config = getattr(tf, f"{architecture}Config")(
        vision_config=tf.CLIPVisionConfig(**SMALL_SIZES, image_size=32, patch_size=16),
        text_config=tf.MistralConfig(**DECODER_CONFIG, **SPECIAL_IDS, sliding_window=None),
        image_token_index=TOKEN_IDS["<image>"],
        **grids,
    )
    images = getattr(tf, f"{architecture}ImageProcessor")(size={"shortest_edge": 32}, crop_size=32, **grids)
    layout = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = getattr(tf, f"{architecture}Processor")(
        images, build_tokenizer("<s> $A"), chat_template=IMAGES_FIRST_TEMPLATE, **layout
    )
    return getattr(tf, f"{architecture}ForConditionalGeneration")(config), processor


def _build_dual_encoder(architecture):
    text = SMALL_SIZES | SPECIAL_IDS | {"vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 64}
    vision = SMALL_SIZES | {"image_size": 32, "patch_size": 8}
    model = getattr(tf, f"{architecture}Model")(
        getattr(tf, f"{architecture}Config")(text_config=text, vision_config=vision)
    )
    if architecture == "CLIP":
        # transformers reads an end token of 2 as a legacy flag.
        model.config.text_config.eos_token_id = TOKEN_IDS["<video>"]
        backend = build_tokenizer()
        ending = processors.TemplateProcessing(single="$A <video>", special_tokens=[("<video>", TOKEN_IDS["<video>"])])
        backend.backend_tokenizer.post_processor = ending
        return model, tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32), backend
    return model, tf.SiglipImageProcessor(size={"height": 32, "width": 32}), build_tokenizer("$A </s>")


def _build_xclip(architecture):
    _, _, tokenizer = _build_dual_encoder("CLIP")
    text = SMALL_SIZES | SPECIAL_IDS | {"vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 64}
    text["eos_token_id"] = TOKEN_IDS["<video>"]
    temporal = {f"mit_{name}": size for name, size in SMALL_SIZES.items()}
    vision = SMALL_SIZES | temporal | {"image_size": 32, "patch_size": 8, "num_frames": 4}
    config = tf.XCLIPConfig(text_config=text, vision_config=vision, projection_dim=32, prompt_num_attention_heads=4)
    return tf.XCLIPModel(config), tf.VideoMAEImageProcessor(size={"shortest_edge": 32}, crop_size=32), tokenizer


def _build_sentence_encoder(architecture):
    if architecture == "T5":
        config = tf.T5Config(vocab_size=VOCABULARY_SIZE, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
        return tf.T5ForConditionalGeneration(config), build_tokenizer("$A </s>", model_max_length=512)
    config = tf.BertConfig(**SMALL_SIZES, vocab_size=VOCABULARY_SIZE, initializer_range=0.3)
    return tf.BertModel(config), build_tokenizer("<s> $A </s>", model_max_length=512)


def _build_blip(architecture):
    text = SMALL_SIZES | SPECIAL_IDS | {"vocab_size": VOCABULARY_SIZE, "sep_token_id": 2, "encoder_hidden_size": 32}
    vision = SMALL_SIZES | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
    model = tf.BlipForConditionalGeneration(
        tf.BlipConfig(text_config=text | {"initializer_range": 0.3}, vision_config=vision)
    )
    return model, tf.BlipProcessor(tf.BlipImageProcessor(size={"height": 32, "width": 32}), build_tokenizer())


BUILDERS = {
    "Bert": _build_sentence_encoder,
    "T5": _build_sentence_encoder,
    "Blip": _build_blip,
    "SmolVLM": _build_smolvlm,
    "Idefics3": _build_smolvlm,
    "Qwen2VL": _build_qwen,
    "Qwen2_5_VL": _build_qwen,
    "LlavaNext": _build_llava,
    "Llava": _build_llava,
    "CLIP": _build_dual_encoder,
    "Siglip": _build_dual_encoder,
    "XCLIP": _build_xclip,
}


@torch.no_grad()
def _force_nonempty_answers(model):
    """Whatever the seed and the CPU, every answer and each of its lines begins with a letter, so none is empty.

    One dimension of the hidden state, which no layer writes to, says that the last token was no letter. The head then
    rules out all but letters. Letters may still be followed by anything, so answers differ and end at different times.
    """
    non_letters = torch.ones(VOCABULARY_SIZE, dtype=torch.bool)
    non_letters[build_tokenizer().convert_tokens_to_ids(list(string.ascii_letters))] = False
    head = model.text_decoder.get_output_embeddings() if hasattr(model, "text_decoder") else model.lm_head
    if head.bias is not None:  # BLIP
        head.bias[non_letters] = -1e4
        return
    assert head.weight is not model.get_input_embeddings().weight
    model.get_input_embeddings().weight[:, 0] = non_letters.float()
    for layer in model.get_decoder().layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    head.weight[:, 0] = -1e3 * non_letters


@torch.random.fork_rng(devices=[])  # the first test that needs a model keeps its random state
def save_model(architecture, directory):
    torch.manual_seed(0)
    directory.mkdir(parents=True, exist_ok=True)
    if architecture.startswith("open_"):
        _save_open_clip(directory, architecture == "open_siglip")
    else:
        model, *rest = BUILDERS[architecture](architecture)
        if BUILDERS[architecture] in (_build_smolvlm, _build_qwen, _build_llava, _build_blip):
            _force_nonempty_answers(model)
        for part in (model, *rest):
            part.save_pretrained(directory)
    for path in directory.rglob("*"):  # a directory's revision comes from its files' times
        os.utime(path, (1e9, 1e9))
    return directory


def _save_open_clip(directory, siglip):
    import open_clip
    from safetensors.torch import save_file

    config, model_class = OPEN_CLIP, open_clip.CLIP
    if siglip:
        vision = {"image_size": 32, "timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map"}
        small = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 8, "img_size": 32}
        vision |= {"timm_proj": "none", "timm_model_kwargs": small}
        text = {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "norm_kwargs": {"eps": 1e-6}}
        text |= OPEN_CLIP["text_cfg"] | {"act_kwargs": {"approximate": "tanh"}}
        config, model_class = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}, open_clip.CustomTextCLIP
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"custom_text": siglip}}))
    save_file(model_class(**config).state_dict(), directory / "open_clip_model.safetensors")
