"""Shape guards."""

from dataclasses import dataclass

from camshaft.ir import extents
from camshaft.ir.extents import Extent, Shape, SymbolicDim

DO_NOT_BROADCAST = "sizes {} and {} do not broadcast"


@dataclass(frozen=True)
class ShapeGuard:
    """A condition on the symbolic dimensions that is checked at each call: `slack` must not be negative."""

    slack: Extent
    message: str
    quoted: Shape = ()  # the values of the message's {} fields
    may_wait: bool = False  # until after the kernels, whose own check of their indices keeps them safe

    @property
    def sizes(self) -> set[SymbolicDim]:
        variables = (variable for extent in (self.slack, *self.quoted) for variable in extents.variables(extent))
        return {variable for variable in variables if isinstance(variable, SymbolicDim)}

    def without_broadcasting(self) -> "ShapeGuard":
        """If a size may be a constant or 1, the guard that it is the constant."""
        if not self.message.endswith(DO_NOT_BROADCAST) or not isinstance(self.quoted[1], int):
            return self
        difference = self.quoted[0] - self.quoted[1]
        return ShapeGuard(-difference * difference, self.message, self.quoted)
