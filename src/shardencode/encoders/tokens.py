"""From a caption to the tokens that a text model is given."""

import time
from typing import Any

from shardencode.encoders.captions import CaptionSettings
from shardencode.encoders.contract import Facts
from shardencode.encoders.file_choice import TOKENIZER_FILES, ModelRequest
from shardencode.encoders.model_files import ModelFiles
from shardencode.encoders.pretrained import loading, quiet_transformers
from shardencode.encoders.text_model import family_of
from shardencode.errors import UsageError, first_line
from shardencode.options import option

_CHAT_FILES = ("chat_template.jinja", "chat_template.json")
_CAPTION = "a caption to find"


class TokenSettings(CaptionSettings):
    """The keys of `text` that say which tokens a caption becomes."""

    tokenizer: str | None = option(default=None, recipe=False)  # Where it is, if not with the model.
    tokenizer_subfolder: str | None = option(default=None, recipe=False)  # Within that.
    lowercase: bool | None = None  # Of the caption alone.
    strip: bool = False  # Remove the white space at the caption's ends.
    suffix: str = ""  # Put after each caption.
    chat_template: bool | dict[str, str | bool] = False  # Use the model's. A table has `system` and its variables.

    def model_requests(self) -> dict[str, ModelRequest]:
        subfolder = self.tokenizer_subfolder
        if subfolder is None and not self.tokenizer and self.subfolder:
            # A diffusers pipeline keeps text_encoder_2's tokenizer in tokenizer_2.
            subfolder = self.subfolder.replace("text_encoder", "tokenizer")
        revision = None if self.tokenizer else self.revision
        extras = _CHAT_FILES if self.chat_template else ()
        tokenizer = ModelRequest(self.tokenizer or self.model, subfolder, revision, TOKENIZER_FILES, extras=extras)
        return super().model_requests() | {"tokenizer": tokenizer}


class Tokenizer:
    """A model's tokenizer, with the keys that change a caption before it."""

    def __init__(self, settings: TokenSettings, facts: Facts) -> None:
        self._settings, files = settings, facts.files["tokenizer"]
        with loading(files, settings.where):
            self._own = quiet_transformers().AutoTokenizer.from_pretrained(
                files.folder, padding_side="right", trust_remote_code=False
            )
            check_vocabulary(self._own, files, f"{settings.where}.tokenizer")
            is_cased = self.ids("A Cat") != self.ids("a cat")
        self.limit: int = self._own.model_max_length
        self.pad: int = next((n for n in (self._own.pad_token_id, self._own.eos_token_id) if n is not None), 0)
        # SigLIP was trained on lower case, and the tokenizer of SigLIP 2 does not see to that.
        self._lowers = family_of(facts) == "siglip" and is_cased if settings.lowercase is None else settings.lowercase
        self._chat = _Chat(self._own, settings, files) if settings.chat_template else None

    def text(self, caption: str) -> str:
        caption = caption.lower() if self._lowers else caption
        text = self._settings.prefix + (caption.strip() if self._settings.strip else caption) + self._settings.suffix
        return self._chat(text) if self._chat else text

    def ids(self, text: str, limit: int | None = None) -> list[int]:
        """A chat template writes the special tokens itself."""
        settings = {"truncation": bool(limit), "max_length": limit, "verbose": False}
        return list(self._own(text, add_special_tokens=not self._settings.chat_template, **settings)["input_ids"])


class _Chat:
    """Makes a text the user's turn in the model's own chat template."""

    def __init__(self, tokenizer: Any, settings: TokenSettings, files: ModelFiles) -> None:
        self._tokenizer, key = tokenizer, f"{settings.where}.chat_template"
        given = settings.chat_template if isinstance(settings.chat_template, dict) else {}
        self._variables: dict[str, Any] = {"add_generation_prompt": True, **given}
        self._system = self._variables.pop("system", None)
        # A model with a vision tower may have only its processor's template, which takes a list of parts.
        tokenizer.chat_template = tokenizer.chat_template or files.config("chat_template.json").get("chat_template")
        if not tokenizer.chat_template:
            raise UsageError(f"{files.request.place} has no chat template. Remove {key}, and set prefix and suffix.")
        for self._in_parts in (False, True):
            try:
                text, cause = self(_CAPTION), "it leaves the caption out"
            except Exception as error:  # A template is a program, and may raise anything.
                text, cause = "", first_line(error)
            if "strftime_now" in str(tokenizer.chat_template) and time.strftime("%Y") in text:
                raise UsageError(
                    f"the chat template of {files.request.place} writes today's date, so the states would change "
                    f"from day to day. Remove {key}, and write the template as prefix and suffix."
                )
            if _CAPTION in text:
                return
        raise UsageError(f"the chat template of {files.request.place} does not work: {cause}. Correct {key}.")

    def __call__(self, text: str) -> str:
        turns = {"user": text} if self._system is None else {"system": self._system, "user": text}
        messages = [
            {"role": role, "content": [{"type": "text", "text": words}] if self._in_parts else words}
            for role, words in turns.items()
        ]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._variables))


def check_vocabulary(tokenizer: Any, files: ModelFiles, key: str) -> None:
    """Without its vocabulary file, a tokenizer loads with nothing but its special tokens and a mark for spaces."""
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder.keys() | set(tokenizer.all_special_ids)) + 1:
        raise UsageError(
            f"the tokenizer in {files.request.place} has no vocabulary, so all words would get the same tokens. "
            f"Add its tokenizer.json or its vocabulary file, or correct {key}."
        )
