"""The adapters that a server has: those that it was started with, and a cache of those that requests have sent."""

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from common.engine.messages import AddAdapter, DropAdapter
from common.errors import Overloaded, RequestError, StartupError, quoted
from common.inputs.adapter import Targets, Update, digest_of
from common.inputs.floats import FLOAT_BYTES
from common.inputs.peft import read_peft
from common.models.card import ModelCard
from common.options import Options
from common.serving.checks import check_count, check_known_fields, check_range
from common.serving.lora_fields import inline_updates
from common.serving.tenants import scope_to_tenant
from splitserve.v1 import LoraConfig, Request


@dataclass(eq=False)
class Adapter:
    number: int  # by which the engine knows it; never used again
    digest: bytes
    size: int  # in values on the device
    reference: LoraConfig  # how to name it to a context server
    whole: bytes = b""  # a serialized LoraConfig, for one that lacks it
    users: int = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1


class Adapters:
    def __init__(
        self, options: Options, card: ModelCard, tell_engine: Callable[[AddAdapter | DropAdapter], None]
    ) -> None:
        self._options, self._model, self._tell_engine = options, card.architecture, tell_engine
        self._targets, self._value_bytes = Targets(card.architecture), FLOAT_BYTES[card.dtype]
        self._numbers = itertools.count(1)
        self.named: dict[str, Adapter] = {}
        self._sent: OrderedDict[Hashable, Adapter] = OrderedDict()  # by salt and task id; least recently used first
        self.cached_bytes = 0

    def read_named(self) -> list[AddAdapter]:
        """Returns what the engine has to be told once it is ready."""
        additions = []
        for name, _, folder in (given.partition("=") for given in self._options.lora):
            try:
                updates = read_peft(Path(folder).expanduser(), self._targets)
                self.named[name] = self._checked("it", updates, LoraConfig(name=name))
            except (StartupError, RequestError) as error:
                raise StartupError(f"--lora {name}={folder}: {error}") from error
            additions.append(AddAdapter(self.named[name].number, updates))
        return additions

    async def chosen_by(self, request: Request) -> Adapter | None:
        """Put it `in_use` before the next await, or it may be evicted."""
        lora = request.lora_config
        if request.HasField("language_adapter_uid"):
            if request.HasField("lora_config"):
                raise RequestError("language_adapter_uid and lora_config are both set; a request has one adapter")
            source = f"this server has {len(self.named)} adapters"
            check_range("language_adapter_uid", request.language_adapter_uid, 0, len(self.named) - 1, source=source)
            return list(self.named.values())[request.language_adapter_uid]
        if not request.HasField("lora_config"):
            return None
        check_known_fields("lora_config", lora)
        given = [field.name for field, _ in lora.ListFields()]
        if given not in (["name"], ["task_id"], ["task_id", "weights", "config"]):
            raise RequestError(
                f"lora_config has {', '.join(given) or 'nothing'}; "
                "set name, or task_id, or task_id with weights and config"
            )
        if lora.name:
            if lora.name not in self.named:
                names = ", ".join(map(repr, list(self.named)[:20])) or "none"
                raise RequestError(f"lora_config.name is {quoted(lora.name)}; this server has {names}", "NOT_FOUND")
            return self.named[lora.name]
        key = scope_to_tenant(request.cache_salt), lora.task_id
        if lora.HasField("weights"):
            self._keep(key, *await asyncio.to_thread(self._read_sent, lora))
        if key not in self._sent:
            message = (
                f"lora_config.task_id is {lora.task_id}, which this server does not have under this cache_salt "
                "and bearer token; send it again with weights and config"
            )
            raise RequestError(message, "NOT_FOUND")
        self._sent.move_to_end(key)
        return self._sent[key]

    def _read_sent(self, lora: LoraConfig) -> tuple[Adapter, list[Update]]:
        updates = inline_updates(lora, self._model, self._targets)
        adapter = self._checked("lora_config", updates, LoraConfig(task_id=lora.task_id))
        adapter.whole = lora.SerializeToString()
        check_count(
            "lora_config",
            self._host_bytes(adapter),
            "bytes on the host",
            self._options.lora_host_cache_mib << 20,
            source="--lora-host-cache-mib",
        )
        return adapter, updates

    def _checked(self, subject: str, updates: list[Update], reference: LoraConfig) -> Adapter:
        rank, size = max(update.rank for update in updates), self._targets.size_of(updates)
        check_range(
            f"the highest rank that {subject} has", rank, 1, self._options.max_lora_rank, source="--max-lora-rank"
        )
        room = self._options.lora_device_cache_mib << 20
        check_count(subject, size * self._value_bytes, "bytes on the device", room, source="--lora-device-cache-mib")
        return Adapter(next(self._numbers), digest_of(updates), size, reference)

    def _host_bytes(self, adapter: Adapter) -> int:
        """Here, and in the engine."""
        return len(adapter.whole) + adapter.size * self._value_bytes

    def _keep(self, key: Hashable, adapter: Adapter, updates: list[Update]) -> None:
        if key in self._sent and self._sent[key].digest == adapter.digest:
            return
        excess, leaving = self.cached_bytes + self._host_bytes(adapter) - (self._options.lora_host_cache_mib << 20), []
        for old_key, old in self._sent.items():
            if excess <= 0:
                break
            if not old.users:
                excess -= self._host_bytes(old)
                leaving.append(old_key)
        if excess > 0:
            raise Overloaded("the adapters of open requests leave no room for this one (--lora-host-cache-mib)")
        for old in map(self._sent.pop, leaving):
            self.cached_bytes -= self._host_bytes(old)
            self._tell_engine(DropAdapter(old.number))
        if before := self._sent.pop(key, None):  # open requests may have it; nothing finds it under its number
            self._sent[before.number] = before
            self._sent.move_to_end(before.number, last=False)
        self._sent[key] = adapter
        self.cached_bytes += self._host_bytes(adapter)
        self._tell_engine(AddAdapter(adapter.number, updates))
