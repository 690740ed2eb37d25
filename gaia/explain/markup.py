"""Builds HTML and SVG as a tree, so that text is escaped wherever it comes from."""

from xml.etree.ElementTree import Element


def make_tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    """An underscore in an attribute's name is a hyphen, or nothing at the end: `data_line`, `class_`."""
    xml_attributes = {
        key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items() if value is not None
    }
    element = Element(name, xml_attributes)
    for child in content:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element
