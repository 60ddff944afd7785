"""Streams a language model's tokens, from a batch that requests join and leave between steps.

It needs torch and transformers. Start `brokerd`, and then any number of these handlers:

    python examples/language_model.py [--model distilbert/distilgpt2] [--batch-size 8]

`language_model_web.py` puts FastAPI in front of them, and `python -m brokerd gateway` serves them
to Triton's clients as the model "generate". SIGTERM lets a handler finish its texts first.

Decoding is greedy, so a text is the one that the model gives for its prompt alone. The model must
keep the keys and values of all earlier tokens, as GPT-2 and Llama do.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import brokerd
import numpy as np

SERVICE = "generate"
INPUTS = {"prompt": ("BYTES", [1]), "max_tokens": ("INT32", [1])}
OUTPUTS = {"text": ("BYTES", [1])}

Arrays = dict[str, np.ndarray]


@dataclass
class Text:
    """What one call has so far."""

    prompt: list[int]
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    sent: str = ""
    # For each layer, the keys and the values of all but the newest token.
    cache: list[tuple[Any, Any]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)


class Model:
    def __init__(self, name: str) -> None:
        # These imports take seconds, so they count as loading.
        import torch
        import transformers

        self._torch, self._new_cache = torch, transformers.DynamicCache
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)

    def generate(self, requests: list[Arrays]) -> Iterator[tuple[int, Arrays | Exception]]:
        """The handler."""
        texts: dict[int, Text] = {}
        new = dict(enumerate(requests))
        while new or texts:
            if texts:
                self._extend(list(texts.values()))
            for index, request in new.items():
                try:
                    texts[index] = self._begin(request)
                except Exception as error:
                    yield index, error
            calls = brokerd.current_calls()
            for index, text in texts.items():
                is_last = len(text.tokens) == text.max_tokens
                is_last |= text.tokens[-1] == self._tokenizer.eos_token_id
                yield index, {"text": np.array([self._new_words(text, is_last).encode()], object)}
                if is_last:
                    calls[index].end()
            new = brokerd.admit()
            # That has let go of the calls that had ended, which now count as cancelled too.
            texts = {index: text for index, text in texts.items() if not calls[index].cancelled}

    def _begin(self, request: Arrays) -> Text:
        """Reads a prompt, which gives its first token."""
        prompt = self._tokenizer.encode(request["prompt"][0].decode())
        text = Text(prompt, int(request["max_tokens"][0]))
        room = self._model.config.max_position_embeddings
        if not prompt or not 1 <= text.max_tokens <= room - len(prompt):
            raise ValueError(
                f"the prompt has {len(prompt)} tokens and max_tokens is {text.max_tokens}; "
                f"give at least 1 of each, and at most {room} together"
            )
        output = self._model(self._torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
        self._take(output, 0, text)
        return text

    def _extend(self, texts: list[Text]) -> None:
        """Adds a token to each text, in one pass. Shorter texts are padded on the left."""
        torch, longest = self._torch, max(map(len, texts))

        def stack(tensors: tuple[Any, ...]) -> Any:
            pad = torch.nn.functional.pad
            return torch.cat([pad(it, (0, 0, longest - 1 - it.shape[2], 0)) for it in tensors])

        cache = self._new_cache()
        for layer, pairs in enumerate(zip(*(text.cache for text in texts), strict=True)):
            keys, values = zip(*pairs, strict=True)
            cache.update(stack(keys), stack(values), layer)
        lengths = torch.tensor([[len(text)] for text in texts])
        output = self._model(
            torch.tensor([text.tokens[-1:] for text in texts]),
            past_key_values=cache,
            attention_mask=(torch.arange(longest) >= longest - lengths).long(),
            position_ids=lengths - 1,
        )
        for row, text in enumerate(texts):
            self._take(output, row, text)

    @staticmethod
    def _take(output: Any, row: int, text: Text) -> None:
        """Keeps one text's part of a pass, without the padding."""
        own = slice(row, row + 1), slice(None), slice(-len(text), None)
        text.cache = [(it.keys[own], it.values[own]) for it in output.past_key_values.layers]
        text.tokens.append(int(output.logits[row, -1].argmax()))

    def _new_words(self, text: Text, is_last: bool) -> str:
        whole: str = self._tokenizer.decode(text.tokens, skip_special_tokens=True)
        if not is_last:
            # A character can take several tokens.
            whole = whole.rstrip("\N{REPLACEMENT CHARACTER}")
        words, text.sent = whole[len(text.sent) :], whole
        return words


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N")
    args = parser.parse_args()
    with brokerd.loading(SERVICE):
        handler = Model(args.model).generate
        brokerd.serve(SERVICE, handler, batch_size=args.batch_size, inputs=INPUTS, outputs=OUTPUTS)


if __name__ == "__main__":
    main()
