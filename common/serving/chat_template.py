"""Renders a model's chat template, and probes it for the roles and the content format that it handles."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from jinja2 import nodes
from transformers.utils.chat_template_utils import _compile_jinja_template

from common.errors import RequestError, quoted

Message = Mapping[str, str]

_STANDARD_ROLES = "system", "user", "assistant"
_ROLE_PATTERN = re.compile(r"\w[\w-]*")  # so that a role cannot hold a control token
_UNKNOWN_ROLE, _PROBE_CONTENT = "unknownrole", "probecontent"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # The public render_jinja_template replaces callable variables, so it cannot override strftime_now.
        self._template = _compile_jinja_template(source)
        self._variables = {**special_tokens, "tools": None, "documents": None}
        constants = self._template.environment.parse(source).find_all(nodes.Const)
        self.string_constants = frozenset(node.value for node in constants if isinstance(node.value, str))
        self._uses_content_parts = False
        if _PROBE_CONTENT not in self._render_probe("user"):
            # Templates of vision-language models iterate over typed parts, and silently drop a string.
            self._uses_content_parts = True
            self._uses_content_parts = _PROBE_CONTENT in self._render_probe("user")
        candidate_roles = filter(_ROLE_PATTERN.fullmatch, self.string_constants)
        self._roles = {*_STANDARD_ROLES, *filter(self._probe_role, candidate_roles)}

    def render(self, messages: Sequence[Message], timestamp: int, add_generation_prompt: bool = True) -> str:
        """`timestamp` is the Unix time that strftime_now formats, in UTC."""
        conversation: Sequence[Mapping[str, Any]] = messages
        if self._uses_content_parts:
            conversation = [{**item, "content": [{"type": "text", "text": item["content"]}]} for item in messages]
        try:
            text: str = self._template.render(
                self._variables,
                messages=conversation,
                add_generation_prompt=add_generation_prompt,
                strftime_now=lambda format: datetime.fromtimestamp(timestamp, UTC).strftime(format),
            )
        except Exception as error:  # a template's expressions can raise any Python exception
            raise RequestError(f"messages: the model's chat template refused them: {quoted(str(error))}") from error
        return text

    def resolve_roles(self, messages: Sequence[Message]) -> list[Message]:
        """Rejects unknown roles. `developer` means `system`, unless the template handles it."""
        resolved = list(messages)
        for index, message in enumerate(messages):
            if (role := message["role"]) in self._roles:
                continue
            if role != "developer":
                raise RequestError(
                    f"messages[{index}].role is {quoted(role)}; it must be {', '.join(map(repr, _STANDARD_ROLES))} "
                    "or a role that the model's chat template handles"
                )
            resolved[index] = {**message, "role": "system"}
        return resolved

    def render_delimiter_probe(self) -> str:
        """Returns text that contains every delimiter that the template writes around any role."""
        turns = "user", "assistant", "user"
        chats = turns, ("system", *turns), *(("user", "assistant", role) for role in self._roles - {*_STANDARD_ROLES})
        return "".join(self._render_probe(*roles) for roles in chats)

    def _probe_role(self, role: str) -> bool:
        """Returns whether the template treats `role` like `assistant`, or specially other than by printing it."""

        def render_both_orders(candidate: str) -> str:
            return (self._render_probe("user", candidate) + self._render_probe(candidate, "user")).casefold()

        text, unknown_text = render_both_orders(role), render_both_orders(_UNKNOWN_ROLE)
        is_assistant_alias = text == render_both_orders("assistant") and text != unknown_text
        return is_assistant_alias or text != unknown_text.replace(_UNKNOWN_ROLE, role.casefold())

    def _render_probe(self, *roles: str) -> str:
        """Returns the text of a chat with these roles, or the template's error message."""
        try:
            messages = [{"role": role, "content": _PROBE_CONTENT} for role in roles]
            return self.render(messages, timestamp=0, add_generation_prompt=False)
        except RequestError as error:
            return str(error)
