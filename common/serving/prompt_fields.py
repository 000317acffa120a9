"""Checks what a request gives the model to read: its prompt, and the inputs beside that."""

import asyncio
from collections.abc import Sequence

from common.engine.messages import Ready
from common.errors import RequestError
from common.inputs.keys import Note, with_keys
from common.inputs.values import NO_INPUTS, Inputs
from common.models.card import ModelCard
from common.options import Options
from common.serving import embedding_fields, encoder_fields
from common.serving.checks import check_count, check_known_fields, check_token_ids
from common.serving.encoding import EncodingExecutor, TooManyTokensError
from common.serving.order import Limits
from common.serving.position_fields import positions_of
from common.serving.tokenizer import Tokenizer
from splitserve.v1 import Request

MAX_MESSAGES = 4096
MAX_CHARACTERS_PER_TOKEN = 32  # of the sequence limit: longer text is refused without being tokenized
INPUT_FIELDS = frozenset(encoder_fields.PROMPT_FIELDS + encoder_fields.ENCODER_FIELDS)
_WITH_TENSORS = INPUT_FIELDS - {"encoder_input_token_ids", "encoder_output_length", "skip_cross_attn_blocks"}


class PromptReader:
    def __init__(self, options: Options, card: ModelCard, ready: Ready, limits: Limits, tokenizer: Tokenizer) -> None:
        self._options, self._model, self._limits, self._tokenizer = options, card.architecture, limits, tokenizer
        self._start_id, self._longest_chunk = card.defaults.start_id, ready.max_num_tokens
        self._executor = EncodingExecutor()
        placeholder_texts = (tokenizer.decode([token_id], False) for token_id in self._model.placeholder_token_ids)
        self._placeholder_texts = list(filter(None, placeholder_texts))
        limited_by_model = ready.max_seq_len == self._model.max_positions
        self._limit_source = "the model's" if limited_by_model else "set by this server's KV pool or --max-seq-len"

    async def read(self, request: Request, template_time: int) -> tuple[list[int], Inputs]:
        """`template_time` is the Unix time that the chat template sees."""
        given, encoder = {field.name for field, _ in request.ListFields()}, self._model.encoder
        encoder_fields.check_fields_suit(given, encoder)
        prompt, encoder_ids = await self._prompt(request, given, template_time), list[int]()
        embedding_fields.check_placeholders(request, prompt, self._model.placeholder_token_ids)
        if not (encoder or given & INPUT_FIELDS):
            return prompt, NO_INPUTS
        if encoder and "prompt" in given:
            encoder_ids = await self._tokenize("prompt", request, encoder.max_positions, "the encoder's")
        arguments = request, prompt, encoder_ids or request.encoder_input_token_ids
        if given & _WITH_TENSORS:
            return prompt, await asyncio.to_thread(self._inputs, *arguments)
        return prompt, self._inputs(*arguments)

    def _inputs(self, request: Request, prompt: list[int], encoder_ids: Sequence[int]) -> Inputs:
        model, embeddings, notes = self._model, None, list[Note]()
        if embedding_fields.brings_embeddings(request):
            embeddings, notes = embedding_fields.embeddings_of(request, prompt, self._limits)
        positions, rotations = positions_of(request, len(prompt), model, self._limits.max_seq_len)
        source = encoder_fields.source_of(request, encoder_ids, model.encoder) if model.encoder else None
        inputs = Inputs(positions=positions, embeddings=embeddings, rotations=rotations, source=source)
        return with_keys(inputs, notes, self._options.tokens_per_page)

    async def _prompt(self, request: Request, given: set[str], template_time: int) -> list[int]:
        """The decoder's."""
        forms = [name for name in ("input_token_ids", "prompt", "messages") if name in given]
        longest = self._limits.max_seq_len
        if self._model.encoder:
            if not request.input_token_ids and self._start_id is None:
                raise RequestError(
                    "input_token_ids is empty; it is the decoder's prompt, and begins with its start token"
                )
            field, ids = "input_token_ids", request.input_token_ids or [self._start_id or 0]
        elif len(forms) == 1:
            [field] = forms
            ids = request.input_token_ids or await self._tokenize(
                field, request, longest, self._limit_source, template_time
            )
        else:
            problem = f"{' and '.join(forms)} are set" if forms else "the prompt is empty"
            raise RequestError(f"{problem}; set exactly one of input_token_ids, prompt and messages")
        if not 0 < len(ids) < longest:
            raise RequestError(
                f"{field} has {len(ids)} tokens; it must have 1 to {longest - 1}, "
                f"to leave room for output within the sequence limit of {longest} ({self._limit_source})"
            )
        if self._options.chunking == "off":
            check_count(field, len(ids), "tokens", self._longest_chunk, source="--max-num-tokens, with --chunking off")
        prompt = list(ids)
        if not embedding_fields.brings_embeddings(request):
            check_token_ids(field, prompt, self._limits.vocab_size)  # a tokenizer may know more tokens than its model
        return prompt

    async def _tokenize(
        self, field: str, request: Request, max_token_count: int, limit_source: str, template_time: int = 0
    ) -> list[int]:
        check_count("messages", len(request.messages), "messages", MAX_MESSAGES)
        character_count = len(request.prompt)
        for index, message in enumerate(request.messages):
            check_known_fields(f"messages[{index}]", message)
            character_count += len(message.role) + len(message.content) + len(message.name)
        max_character_count = MAX_CHARACTERS_PER_TOKEN * max_token_count
        check_count(field, character_count, "characters", max_character_count, may_be_empty=bool(request.messages))
        embedding_fields.check_message_placeholders(request, self._placeholder_texts)

        def encode() -> list[int]:
            if request.messages:
                return self._tokenizer.encode_chat(request.messages, template_time, max_token_count)
            return self._tokenizer.encode_prompt(request.prompt, max_token_count)

        try:
            return await self._executor.run(encode, character_count)
        except TooManyTokensError:
            raise RequestError(
                f"{field} has more than {max_token_count} tokens in its {character_count} characters; "
                f"the sequence limit is {max_token_count} ({limit_source})"
            ) from None
