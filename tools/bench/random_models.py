"""The paper's models at full size with random weights, for a machine that cannot download them."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

import stt_lib
from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms.local import LocalMllm

QWEN_TEXT = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN_TEXT |= {"num_attention_heads": 28, "num_key_value_heads": 4}
QWEN_TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
QWEN_VISION = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 3584}
_SPECIAL_TOKENS = ["<pad>", "</s>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}user:{% for part in message['content'] %}{% if part['type'] == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part['text'] }}{% endif %}{% endfor %}</s>{% endfor %}"
    "assistant:"
)


def save_random_clip(directory: Path) -> str:
    """Save CLIP L/14 in open_clip's format, and return its name as an encoder."""
    import open_clip

    config = open_clip.get_model_config("ViT-L-14-quickgelu")
    directory.mkdir()
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    return str(directory)


def create_random_qwen(directory: Path, hardware: Hardware) -> LocalMllm:
    """Build Qwen2-VL-7B on the device. Its tokenizer is trained on our prompts, to give about one token a word."""
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    bpe = ByteLevelBPETokenizer()
    prompts = Path(stt_lib.__file__).with_name("prompts.toml")
    bpe.train(str(prompts), min_frequency=1, special_tokens=_SPECIAL_TOKENS, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, pad_token="<pad>", eos_token="</s>"
    )
    id_names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    config = transformers.Qwen2VLConfig(
        text_config=QWEN_TEXT | {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=QWEN_VISION,
        **{name: index for index, name in enumerate(id_names, 2)},
    )
    config.save_pretrained(directory)
    mllm = LocalMllm(str(directory), hardware)
    with torch.device(hardware.device):
        mllm.model = transformers.AutoModelForImageTextToText.from_config(config, dtype=hardware.dtype).eval()
    image_processor, video_processor = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    mllm.processor = transformers.Qwen2VLProcessor(
        image_processor, tokenizer, video_processor, chat_template=_CHAT_TEMPLATE
    )
    return mllm
