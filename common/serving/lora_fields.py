"""Checks an adapter that a request brings, in TensorRT-LLM's layout."""

from collections.abc import Iterator

from common.errors import RequestError
from common.inputs.adapter import Target, Targets, Update
from common.models.card import Architecture
from common.models.parameters import ENCODER
from common.serving.checks import check_count, check_range
from common.serving.tensors import LARGEST_INPUT, checked_floats, checked_integers
from splitserve.v1 import LoraConfig


def inline_updates(lora: LoraConfig, model: Architecture, targets: Targets) -> list[Update]:
    config = checked_integers("lora_config.config", lora.config, ["rows", 3])
    weights = checked_floats("lora_config.weights", lora.weights, [len(config), "width"], largest=LARGEST_INPUT)
    modules, updates, by_matrix = _modules(model), list[Update](), dict[str, list[Target]]()
    check_count("lora_config.config", len(config), "rows", len(modules) * model.num_layers)
    for row, (module, layer, rank) in enumerate(config.tolist()):
        field = f"lora_config.config[{row}]"
        if module not in modules:
            raise RequestError(f"{field} has module {module}; this model has {sorted(modules)}")
        check_range(f"the layer of {field}", layer, 0, model.num_layers - 1)
        check_range(f"the rank of {field}", rank, 1)
        own = list(_targets(modules[module], layer, targets))
        used, needed = rank * own[0].inputs, rank * (own[0].inputs + sum(one.stop - one.start for one in own))
        if needed > weights.shape[1]:
            raise RequestError(f"lora_config.weights has {weights.shape[1]} columns; {field} needs {needed}")
        down = weights[row, :used].tobytes()
        for target in own:
            others = by_matrix.setdefault(target.matrix, [])
            if any(other.start < target.stop and target.start < other.stop for other in others):
                raise RequestError(f"{field} changes what an earlier row does")
            others.append(target)
            up = weights[row, used : (used := used + rank * (target.stop - target.start))]
            updates.append(Update(target, rank, down, up.tobytes()))
    return updates


_Part = tuple[str, int, int]  # a pattern for the matrix's name, and a range of its outputs


def _modules(model: Architecture) -> dict[int, list[_Part]]:
    queries, kv, mlp = model.num_heads * model.head_size, model.num_kv_heads * model.head_size, model.mlp_size
    edges = 0, queries, queries + kv, queries + 2 * kv
    modules = {1 + part: [("{}.qkv", edges[part], edges[part + 1])] for part in range(3)}
    modules |= {0: [("{}.qkv", 0, edges[3])], 4: [("{}.attention_output", 0, model.hidden_size)]}
    modules |= {5: [("{}.up", 0, mlp)], 6: [("{}.down", 0, model.hidden_size)]}
    if model.is_gated:
        modules[7] = [("{}.up", mlp, 2 * mlp)]
    if model.encoder:
        cross = [("{}.cross_query", 0, queries), *((ENCODER + "{}.cross_kv", at, at + kv) for at in (0, kv))]
        modules |= {
            8: cross,
            9: cross[:1],
            10: cross[1:2],
            11: cross[2:],
            12: [("{}.cross_output", 0, model.hidden_size)],
        }
    return modules


def _targets(parts: list[_Part], layer: int, targets: Targets) -> Iterator[Target]:
    for pattern, start, stop in parts:
        yield Target(name := pattern.format(layer), start, stop, targets.matrices[name].shape[1])
