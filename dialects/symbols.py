"""Unique names for a module's new symbols."""

from collections import Counter

from xdsl.dialects.builtin import ModuleOp, StringAttr


class SymbolNamer:
    def __init__(self, module: ModuleOp) -> None:
        names = (op.get_attr_or_prop("sym_name") for op in module.ops)
        self._used_names = {name.data for name in names if isinstance(name, StringAttr)}
        self._counts = Counter[str]()

    def make_unique_name(self, stem: str) -> str:
        """Reserves and returns the first unused name of `stem`, `stem_1`, `stem_2`, ..."""
        name = stem
        while name in self._used_names:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._used_names.add(name)
        return name
