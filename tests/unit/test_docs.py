import ast
import inspect
import re
import runpy

from pages import ROOT

import orcalike


def test_the_reference_is_current():
    built = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["page"]()
    assert (ROOT / "docs" / "api.md").read_text() == built, "run `make docs`"


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, name, anchor)


def public_functions():
    for module in (orcalike, orcalike.datasets, orcalike.tracking):
        for value in (getattr(module, name) for name in module.__all__):
            names = vars(value) if inspect.isclass(value) else ()
            members = [getattr(value, name) for name in names if not name.startswith("_")]
            yield from filter(inspect.isroutine, [value, *members])


def test_every_public_function_documents_its_arguments_and_its_result():
    internal = ("as_source", "on_shutdown")
    for function in (one for one in public_functions() if one.__name__ not in internal):
        text, signature = inspect.getdoc(function), inspect.signature(function)
        section = text.partition("Args:\n")[2].partition("\n\n")[0]
        arguments = [name for name in signature.parameters if name != "self"]
        assert re.findall(r"^    \**(\w+): ", section, re.MULTILINE) == arguments, function
        assert ("Returns:" in text) == (signature.return_annotation is not None), function


def test_every_class_says_what_it_is():
    for path in ROOT.glob("orcalike/**/*.py"):
        for node in ast.parse(path.read_text()).body:
            assert not isinstance(node, ast.ClassDef) or ast.get_docstring(node), (path, node.name)
