"""Writes and checks ContextPhaseParams. Whoever reads one treats it as a client's input."""

import hashlib
import math
import secrets
from array import array
from dataclasses import dataclass

import msgspec
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from common.decoding.settings import Candidate, Steering
from common.errors import RequestError, quoted
from common.kv.groups import groups_of
from common.models.card import ModelCard
from common.serving.checks import check_count, check_token_ids
from common.serving.order import Order
from splitserve.v1 import CacheGroup, ContextIdentity, ContextPhaseParams, DataTransceiverState, Fingerprint

FORMAT_VERSION = 1
MAX_STATE_BYTES = 64 << 10
MAX_DRAFT_TOKENS = 1024
_FIELD = "context_phase_params"
_DAMAGED = f"{_FIELD}.state is not a whole DataTransceiverState; pass it on as Prefill returned it"


def fingerprint_of(card: ModelCard) -> Fingerprint:
    fingerprint = Fingerprint(
        weights=card.weights_digest, config=card.architecture.digest, tokenizer=card.tokenizer_digest, dtype=card.dtype
    )
    if drafter := card.drafter:
        parts = drafter.weights_digest, drafter.architecture.digest, drafter.head
        fingerprint.drafter = hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
    return fingerprint


def model_digest_of(card: ModelCard) -> str:
    """Of what decides the output."""
    return hashlib.sha256(fingerprint_of(replace(card, drafter=None)).SerializeToString()).hexdigest()[:16]


def cache_layout_of(card: ModelCard) -> list[CacheGroup]:
    return [
        CacheGroup(
            num_layers=len(group.layers),
            num_kv_heads=group.kv_heads,
            head_size=group.head_size,
            window=group.window,
            sink_tokens=group.sinks,
        )
        for group in groups_of(card)
    ]


def check_same_model(context: Fingerprint, generation: Fingerprint) -> None:
    differences = [
        f"{part} ({quoted(getattr(context, part)[:12])} against {quoted(getattr(generation, part)[:12])})"
        for part in ("weights", "config", "tokenizer", "dtype", "drafter")
        if getattr(context, part) != getattr(generation, part)
    ]
    if differences:
        hint = "; --attention-window and --sink-tokens count as config" * (context.config != generation.config)
        hint += "; both need the same --drafter, and '' is none" * (context.drafter != generation.drafter)
        message = f"the context and generation servers differ in {', '.join(differences)}{hint}"
        raise RequestError(message, "FAILED_PRECONDITION")


def request_digest(order: Order) -> bytes:
    """Of all that decides the first tokens. The seed is left out: a client may repeat the reported one."""
    request, features = order.request, order.features
    steering = features.steering or Steering()
    ends_matter = features.search or features.guide or steering.min_tokens
    external = features.speculation and features.speculation.external
    settings = (
        [(field.name, value) for field, value in request.sampling_config.ListFields() if field.name != "seed"],
        request.cache_salt,
        [(field.name, value) for field, value in request.guided_decoding_params.ListFields()],
        features.processor,
        features.client_id,
        features.first_sequence_index,
        request.end_id if ends_matter and request.HasField("end_id") else None,
        (external.tokens, external.threshold) if external and external.logits else None,
    )
    parts = ascii(settings).encode(), steering.bad_words, steering.bias, external.logits if external else b""
    digests = [hashlib.sha256(part).digest() for part in parts]
    return hashlib.sha256(b"".join([*digests, _digest(order.prompt), order.inputs.digest])).digest()


def _digest(tokens: list[int]) -> bytes:
    return hashlib.sha256(array("i", tokens)).digest()


def write_hand_off(
    identity: ContextIdentity,
    job_id: int,
    order: Order,
    first: list[Candidate],
    drafts: list[int],
    lease_id: bytes = b"",
    lease_seconds: float = 0,
) -> ContextPhaseParams:
    tokens, count = [one.token for one in first], order.features.slots
    state = DataTransceiverState(
        format_version=FORMAT_VERSION,
        context=identity,
        lease_id=lease_id,
        lease_duration_ms=round(lease_seconds * 1000),
        request_digest=request_digest(order),
        sampling_config=order.config,
        first_gen_log_probs=[one.log_prob for one in first],
        reserve_tokens=tokens[count:],
        first_gen_scores=[one.score for one in first] if order.features.search else [],
        template_time=order.template_time,
        resumed_digest=_digest(order.resumed),
    )
    return ContextPhaseParams(
        first_gen_tokens=tokens[:count],
        req_id=job_id,
        draft_tokens=drafts,
        state=state.SerializeToString(),
        disagg_id=secrets.randbits(53),
        ctx_dp_rank=0,
        disagg_info_endpoint=identity.address,
    )


@dataclass(frozen=True)
class HandOff:
    """A checked ContextPhaseParams."""

    params: ContextPhaseParams
    state: DataTransceiverState

    def check_belongs_to(self, order: Order) -> None:
        asked = order.request.sampling_config
        seed_differs = asked.HasField("seed") and asked.seed != self.state.sampling_config.seed
        if seed_differs or self.state.request_digest != request_digest(order):
            message = (
                f"{_FIELD} belongs to another request: the prompt, cache_salt, sampling_config or another field that "
                "decides the first token differs from Prefill's"
            )
            raise RequestError(message, "FAILED_PRECONDITION")

    def first_tokens(self, order: Order) -> list[Candidate] | None:
        """None if Prefill was cut short, or the output has been resumed further on since."""
        state, search = self.state, order.features.search
        tokens = [*self.params.first_gen_tokens, *state.reserve_tokens]
        if not tokens or state.resumed_digest != _digest(order.resumed):
            return None
        scores = list(state.first_gen_scores) if search else [0.0] * order.features.sequences
        if len(tokens) != len(scores) or (search and len(tokens) > search.candidates):
            raise RequestError(_DAMAGED)
        return list(map(Candidate, tokens, state.first_gen_log_probs, scores))


def read_hand_off(params: ContextPhaseParams, fingerprint: Fingerprint, vocab_size: int) -> HandOff:
    check_count(f"{_FIELD}.state", len(params.state), "bytes", MAX_STATE_BYTES, may_be_empty=False)
    try:
        state = DataTransceiverState.FromString(params.state)
    except DecodeError:
        raise RequestError(_DAMAGED) from None
    if state.format_version > FORMAT_VERSION:
        message = (
            f"{_FIELD}.state has format version {state.format_version}; this server reads version {FORMAT_VERSION}"
        )
        raise RequestError(message, "FAILED_PRECONDITION")
    are_finite = all(map(math.isfinite, [*state.first_gen_log_probs, *state.first_gen_scores]))
    count = len(state.first_gen_log_probs) - len(state.reserve_tokens)
    if state.format_version < 1 or not state.resumed_digest or not are_finite or count < 0:
        raise RequestError(_DAMAGED)
    check_same_model(state.context.fingerprint, fingerprint)
    if (given := len(params.first_gen_tokens)) != count:
        problem = f"has {given} tokens" if given else "is empty"
        raise RequestError(f"{_FIELD}.first_gen_tokens {problem}; Prefill returned {count}")
    check_token_ids(f"{_FIELD}.first_gen_tokens", params.first_gen_tokens, vocab_size)
    check_token_ids(f"{_FIELD}.state.reserve_tokens", state.reserve_tokens, vocab_size)
    check_count(f"{_FIELD}.draft_tokens", len(params.draft_tokens), "tokens", MAX_DRAFT_TOKENS)
    check_token_ids(f"{_FIELD}.draft_tokens", params.draft_tokens, vocab_size)
    if params.ctx_dp_rank != 0:
        raise RequestError(f"{_FIELD}.ctx_dp_rank is {params.ctx_dp_rank}; it must be 0, as a server is one replica")
    return HandOff(params, state)
