"""LLaVA-1.5-7B's shapes, processor and chat format, with no download."""

import csv
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.tiny_vision import LLAVA_TEMPLATE

_TEXT = {"model_type": "llama", "vocab_size": 32064, "max_position_embeddings": 4096}
_TOWER = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
_TOWER |= {"image_size": 336, "patch_size": 14, "num_attention_heads": 16, "num_hidden_layers": 24}
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_TINY |= {"num_hidden_layers": 2}


def processor(tiny: bool = False) -> transformers.LlavaProcessor:
    """Its tokenizer learns the project's own texts, so prompts have about their real lengths."""
    root = Path(__file__).parents[1]
    texts = [path.read_text("utf-8") for path in root.glob("headwise/interventions/*.py")]
    for path in root.glob("headwise/studies/data/*.csv"):
        texts += [" ".join(row) + " !" for row in csv.reader(path.read_text("utf-8").splitlines())]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    alphabet, marks = [chr(code) for code in (10, *range(33, 127))], ["<s>", "</s>", "<image>"]
    options = {"special_tokens": marks, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(sorted(texts), trainers.BpeTrainer(vocab_size=8000, **options))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    side = 28 if tiny else 336
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
    return transformers.LlavaProcessor(
        images, tokenizer, 14, "default", LLAVA_TEMPLATE, num_additional_image_tokens=1
    )


def config(tiny: bool = False) -> transformers.LlavaConfig:
    text, tower = (_TEXT | _TINY, _TOWER | _TINY | {"image_size": 28}) if tiny else (_TEXT, _TOWER)
    return transformers.LlavaConfig(
        vision_config=dict(tower), text_config=dict(text), image_token_index=2
    )
