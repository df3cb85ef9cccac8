"""How each module of one layer is quantized."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from gsqflow.config.groups import EXPERTS_DOWN, down_of, group_of, in_part
from gsqflow.config.patterns import matches
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Chosen, Config, Include
from gsqflow.config.tensor_types import NamedTypes
from gsqflow.config.values import Bits, GroupedBits, Section
from gsqflow.formats.table import TRAINABLE, TYPES
from gsqflow.formats.widths import Width


class Patterns(Section):
    """What the config says of single modules, as far as it concerns one layer."""

    include: list[Include] = []
    exclude: list[str] = []
    formats: dict[str, str | None] = {}
    named: NamedTypes | None = None
    allocation: dict[str, Bits | GroupedBits] = {}


@dataclass(frozen=True)
class Schemes:
    layer: int
    quant: Quant  # unless a pattern says otherwise
    patterns: Patterns

    @classmethod
    def of_layer(cls, config: Config, layer: int) -> Self:
        patterns = Patterns.model_construct(
            include=config.include,
            exclude=config.exclude,
            formats=config.formats.get(layer, {}),
            named=config.named_types(layer),
            allocation=config.allocated.get(layer, {}),
        )
        quant = config.recipe(layer).quant
        if config.chooses_types and not quant.format:  # planning goes by the largest
            quant = quant.stored_as(TRAINABLE[-1]) or quant
        return cls(layer, quant, patterns)

    def of(self, module: str) -> Quant | None:
        """Return how a module is quantized, if it is."""
        quant, patterns = self.quant, self.patterns
        if any(matches(pattern, self.layer, module) for pattern in patterns.exclude):
            return None
        if rule := self._last_rule(module):
            quant = quant.model_copy(update=rule.model_dump(exclude={"pattern"}, exclude_none=True))
        elif patterns.include:
            return None
        if module in patterns.formats:
            return quant.stored_as(name) if (name := patterns.formats[module]) in TYPES else None
        if entry := patterns.named and patterns.named.entry_of(self.layer, module):
            return quant.stored_as(entry.type) if entry.type else None
        return quant.with_bits(bits) if (bits := self._allocated(module)) else quant

    def chosen(self, modules: Iterable[str], phase: str | None = None) -> dict[str, Quant]:
        """Return the schemes of those modules that are quantized, and in this phase."""
        own = (name for name in modules if in_part(name, phase))
        return {name: scheme for name in own if (scheme := self.of(name))}

    def of_packed(self, linear: str, experts: str | None) -> Quant:
        """Return the scheme of a packed linear, which may be below the module of the `experts`."""
        if experts and linear.startswith(f"{experts}."):
            return self.of_projection(experts, linear.rpartition(".")[2])
        scheme = self.of(linear)
        assert scheme
        return scheme

    def of_projection(self, experts: str, projection: str) -> Quant:
        """Return the scheme of one of the quantized `experts`' projections, or of a stack."""
        scheme, own_type = self.of(experts), self.patterns.formats.get(down_of(experts))
        if scheme and own_type and projection == EXPERTS_DOWN:
            scheme = scheme.stored_as(own_type)
        assert scheme
        return scheme

    def fixed_bits(self, modules: Iterable[str], whole_layer: bool) -> Width | None:
        """Return a group's bits if they are set for any of its linears, or for the whole layer."""
        for module in modules:
            rule, allocated = self._last_rule(module), self._allocated(module)
            if (allocated or (rule and rule.bits) or whole_layer) and (scheme := self.of(module)):
                return allocated or scheme.bits
        return None

    def with_allocation(self, chosen: Chosen) -> Self:
        """Add what a target chose."""
        tables = {
            "allocation": chosen.bits.get(self.layer, {}) | self.patterns.allocation,
            "formats": chosen.types.get(self.layer, {}) | self.patterns.formats,
        }
        return replace(self, patterns=self.patterns.model_copy(update=tables))

    def _allocated(self, module: str) -> Width | None:
        """An entry names the linear itself, or the group that some engines fuse it into."""
        return self.patterns.allocation.get(module, self.patterns.allocation.get(group_of(module)))

    def _last_rule(self, module: str) -> Include | None:
        rules = reversed(self.patterns.include)
        return next((rule for rule in rules if matches(rule.pattern, self.layer, module)), None)
