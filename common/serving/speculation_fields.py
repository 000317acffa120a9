"""Checks a request's drafts, lookahead_config and eagle_config, and the server's defaults for the last two."""

from typing import Final

import numpy as np
from google.protobuf import json_format
from msgspec.structs import replace

from common.errors import RequestError, StartupError
from common.options import Options
from common.serving.checks import check_count, check_known_fields, check_range, check_token_ids
from common.serving.hand_off import MAX_DRAFT_TOKENS
from common.serving.tensors import checked_floats
from common.speculation.settings import MAX_CHILDREN, External, Lookahead, Speculation, Tree
from splitserve.v1 import EagleConfig, ExternalDraftTokensConfig, LookaheadConfig, Request, SamplingConfig

_EXTERNAL: Final = "external_draft_tokens_config"
_FIELDS: Final = _EXTERNAL, "lookahead_config", "eagle_config"
_DEFAULT_WIDTH, _DEFAULT_THRESHOLD = 4, 0.09
_NO_DRAFTS = Lookahead(1, 1, 0)
_EXAMPLES = (
    ("--lookahead-config", '{"window_size": 4, "ngram_size": 3, "verification_set_size": 4}'),
    ("--eagle-config", '{"eagle_choices": [{"ranks": [0]}, {"ranks": [0, 0]}]}'),
)


def usual_speculation(options: Options) -> Speculation:
    """For requests that ask for no lookahead or tree."""
    flag, example = _EXAMPLES[options.lookahead_config is None]
    try:
        if options.lookahead_config is not None:
            return Speculation(lookahead=_lookahead(_parsed(options.lookahead_config, LookaheadConfig()), options))
        if options.eagle_config is not None:
            return Speculation(tree=_tree(_parsed(options.eagle_config, EagleConfig()), options))
    except RequestError as error:
        raise StartupError(f"{flag}: {error}") from error
    except json_format.ParseError as error:
        raise StartupError(f"{flag} must be like '{example}' ({str(error).splitlines()[0]})") from error
    return Speculation()


def _parsed[Config: (LookaheadConfig, EagleConfig)](text: str, message: Config) -> Config:
    if not text.lstrip().startswith("{"):
        raise json_format.ParseError("it is not a JSON object")
    return json_format.Parse(text, message)


def speculation_of(
    request: Request, config: SamplingConfig, usual: Speculation | None, options: Options, vocab_size: int
) -> Speculation | None:
    """Without `usual`, it is for a context server. That judges the client's first draft, and may make some itself."""
    given = [name for name in _FIELDS if request.HasField(name)]
    if config.beam_width > 1:
        if given and (given != ["lookahead_config"] or _lookahead(request.lookahead_config, options) != _NO_DRAFTS):
            raise RequestError(f"{given[0]} is set, and beam_width is {config.beam_width}; beams take no drafts")
        return None
    if given[-2:] == list(_FIELDS[-2:]):
        raise RequestError("lookahead_config and eagle_config are both set; a request has one proposer")
    asked = usual or Speculation()
    if "lookahead_config" in given:
        shape = _lookahead(request.lookahead_config, options) if usual else _NO_DRAFTS
        asked = Speculation(lookahead=shape, insists=True)
    if usual and "eagle_config" in given:
        asked = Speculation(tree=_tree(request.eagle_config, options), insists=True)
    if asked.tree and config.temperature == 0:  # only the likeliest token is typical
        asked = replace(asked, tree=replace(asked.tree, typical_threshold=None))
    if _EXTERNAL in given:
        asked = replace(asked, external=_external(request.external_draft_tokens_config, config, vocab_size))
    return None if asked == Speculation() else asked


def cut_drafts(request: Request, max_tokens: int) -> list[str]:
    """A warning, if there is cause for one."""
    count = len(request.external_draft_tokens_config.tokens)
    return [f"{_EXTERNAL}.tokens was cut from {count} to {max_tokens}, the most output"] * (count > max_tokens)


def _external(config: ExternalDraftTokensConfig, sampling: SamplingConfig, vocab_size: int) -> External:
    check_known_fields(_EXTERNAL, config)
    check_count(f"{_EXTERNAL}.tokens", len(config.tokens), "tokens", MAX_DRAFT_TOKENS, may_be_empty=False)
    check_token_ids(f"{_EXTERNAL}.tokens", tokens := list(config.tokens), vocab_size)
    threshold = config.acceptance_threshold if config.HasField("acceptance_threshold") else None
    if threshold is not None:
        check_range(f"{_EXTERNAL}.acceptance_threshold", threshold, 0, 1, above=True)
    if not config.HasField("logits"):
        if threshold is not None:
            raise RequestError(f"{_EXTERNAL}.acceptance_threshold is set; it needs logits")
        return External(tokens)
    if (count := sampling.num_return_sequences) > 1:
        raise RequestError(
            f"{_EXTERNAL}.logits is set, and num_return_sequences is {count}; one draft would make them alike"
        )
    logits = checked_floats(f"{_EXTERNAL}.logits", config.logits, [len(tokens), vocab_size], allows_bans=True)
    for index in np.flatnonzero(np.isinf(logits[np.arange(len(tokens)), tokens]))[:1]:
        raise RequestError(f"{_EXTERNAL}.logits[{index}] is -inf for token {tokens[index]}, which was drawn from it")
    return External(tokens, config.logits.data, threshold) if sampling.temperature > 0 else External(tokens)


def _lookahead(config: LookaheadConfig, options: Options) -> Lookahead:
    check_known_fields("lookahead_config", config)
    sizes = []
    for name, default, least in ("window_size", 4, 1), ("ngram_size", 3, 1), ("verification_set_size", 4, 0):
        sizes.append(getattr(config, name) if config.HasField(name) else default)  # type: ignore[arg-type]
        check_range(f"lookahead_config.{name}", sizes[-1], least)
    shape = Lookahead(*sizes)
    if shape.ngram == 1 and shape != _NO_DRAFTS:
        raise RequestError("lookahead_config.ngram_size is 1; window_size must then be 1, and verification_set_size 0")
    check_count(
        "lookahead_config", shape.draft_tokens, "draft tokens", options.max_draft_tokens, source="--max-draft-tokens"
    )
    return shape


def _tree(config: EagleConfig, options: Options) -> Tree:
    check_known_fields("eagle_config", config)
    if not options.drafter:
        raise RequestError("eagle_config is set; this server has no --drafter")
    is_typical = config.HasField("greedy_sampling") and not config.greedy_sampling
    threshold = config.posterior_threshold if config.HasField("posterior_threshold") else _DEFAULT_THRESHOLD
    if not 0 <= threshold < 1:
        raise RequestError(f"eagle_config.posterior_threshold is {threshold:.7g}; it must be at least 0 and below 1")
    if config.HasField("posterior_threshold") and not is_typical:
        raise RequestError("eagle_config.posterior_threshold is set; it needs greedy_sampling to be false")
    width = _DEFAULT_WIDTH if config.use_dynamic_tree else 1
    if config.HasField("dynamic_tree_max_top_k"):
        if not config.use_dynamic_tree:
            raise RequestError("eagle_config.dynamic_tree_max_top_k is set; it needs use_dynamic_tree")
        check_range("eagle_config.dynamic_tree_max_top_k", width := config.dynamic_tree_max_top_k, 1, MAX_CHILDREN)
    if config.use_dynamic_tree and config.eagle_choices:
        raise RequestError("eagle_config.eagle_choices and use_dynamic_tree are both set; a tree is one or the other")
    return Tree(_choices(config, options), width, threshold if is_typical else None)


def _choices(config: EagleConfig, options: Options) -> list[list[int]]:
    field = "eagle_config.eagle_choices"
    check_count(field, len(config.eagle_choices), "paths", options.max_draft_tokens, source="--max-draft-tokens")
    for index, path in enumerate(config.eagle_choices):
        check_count(
            f"{field}[{index}].ranks",
            len(path.ranks),
            "ranks",
            options.draft_depth,
            may_be_empty=False,
            source="--draft-depth",
        )
    choices = [list(path.ranks) for path in config.eagle_choices]
    for index, (*parent, rank) in enumerate(choices):
        check_range(f"{field}[{index}].ranks[{len(parent)}]", rank, 0, MAX_CHILDREN - 1)
        if parent and parent not in choices:
            raise RequestError(f"{field}[{index}] is {choices[index]}; its parent {parent} is not among the paths")
        if choices[index] in choices[:index]:
            raise RequestError(f"{field}[{index}] is {choices[index]}, as an earlier path is")
    return choices
