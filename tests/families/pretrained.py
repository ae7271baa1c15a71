"""Pretrained models from Hugging Face, with short inputs."""

from functools import partial

import torch
import transformers
from torch import nn, randint, randn


class Predictions(nn.Module):
    """A transformers model that takes positional tensors, and returns only the named outputs."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.inputs, tensors)))
        return [result[name] for name in self.outputs]


def load(name, kind):
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def _predictor(name, kind, example, outputs=("logits",)):
    inputs = example()
    return Predictions(load(name, kind), tuple(inputs), outputs), tuple(inputs.values())


def _sentences():
    """The second is padded."""
    mask = torch.arange(14) < torch.tensor([[14], [9]])
    return {"input_ids": randint(1000, 20000, (2, 14)), "attention_mask": mask.long()}


def _translation():
    return _sentences() | {"decoder_input_ids": randint(1000, 20000, (2, 6))}


def _transcription():
    return {"input_features": randn(1, 80, 3000), "decoder_input_ids": randint(1000, 20000, (1, 6))}


def _image():
    return {"pixel_values": randn(1, 3, 112, 140)}


def _sound():
    return {"input_values": randn(1, 8000)}


GPT2 = "openai-community/gpt2", "AutoModelForCausalLM"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"
T5 = "google-t5/t5-small", "AutoModelForSeq2SeqLM"

PRETRAINED = {
    "distilbert": partial(_predictor, "distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", _sentences),
    "gpt2": partial(_predictor, *GPT2, _sentences),
    "smollm2": partial(_predictor, *SMOLLM2, _sentences),
    "t5": partial(_predictor, *T5, _translation),
    "dinov2": partial(_predictor, "facebook/dinov2-small", "AutoModel", _image, ("last_hidden_state",)),
    "whisper": partial(_predictor, "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", _transcription),
    "wav2vec2": partial(_predictor, "facebook/wav2vec2-base-960h", "AutoModelForCTC", _sound),
}

GENERATORS = {"gpt2": partial(load, *GPT2), "smollm2": partial(load, *SMOLLM2), "t5": partial(load, *T5)}
