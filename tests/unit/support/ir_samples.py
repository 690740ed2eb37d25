"""Programs that together cover every pass: the examples, and the inputs of the passes' lit tests."""

import re
from typing import NamedTuple

from paths import ROOT

from gaia.dialects import make_context
from gaia.dialects.parsing import parse_module, print_module
from gaia.passes.pipeline import pipeline, run_pass

EXAMPLES = sorted((ROOT / "examples").glob("*.mlir"))
LIT_FILES = sorted((ROOT / "tests" / "filecheck" / "passes").rglob("*.mlir"))


class IRSample(NamedTuple):
    name: str
    text: str
    target: str

    def collect_stages(self):
        """Return the input IR and the IR after each pass that changes more than its first line, by pass name."""
        context, module = make_context(), parse_module(self.text)
        texts = {"input": (last := print_module(module))}
        for each in pipeline(self.target):
            run_pass(each, context, module)
            if (text := print_module(module)).partition("\n")[2] != last.partition("\n")[2]:
                texts[each.name] = last = text
        return texts


def iterate_ir_samples():
    for path in EXAMPLES:
        for target in ("sm_90a", "opencl-gpu", "opencl-cpu"):
            yield IRSample(f"{path.stem}-{target}", path.read_text(), target)
    for path in LIT_FILES:
        text = path.read_text()
        for target in dict.fromkeys(re.findall(r"RUN:.*?target=([\w-]+)", text) or ["opencl-cpu"]):
            for number, piece in enumerate(text.split("// -----")):
                if len(re.findall(r"^ *func\.func ", piece, re.MULTILINE)) == 1:
                    yield IRSample(f"{path.stem}-{number}-{target}", piece, target)
