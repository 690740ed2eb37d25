import runpy

from paths import ROOT


def test_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "document_dialects.py"))
    assert tool["PAGE"].read_text() == tool["render_page"](), "run: python tools/document_dialects.py"
