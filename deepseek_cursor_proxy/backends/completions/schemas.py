"""Makes a tool's loose JSON Schema valid, since DeepSeek checks it against the 2020-12 meta-schema.

A valid schema passes unchanged, except for Kimi and Gemini, which take only a subset. A keyword that cannot be mended
moves into the description, where the model still reads it.
"""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

from ...system.jsontext import JsonObject, as_text, member, parse, parse_object, to_text

_TYPES = {
    **{name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null")},
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("list", "tuple"), "array"),
    "bool": "boolean",
    "dict": "object",
    "none": "null",
}
_DEFINITIONS = ("$defs", "$def", "definitions")
_KNOWN_DRAFTS = ("http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema")
_ESCAPE = r"\\(?:[dDsSwWfnrtvxu]|[pP]\{[LNPSZMC][a-z]?\}|[ -/:-@\[-`{-~])"
_PATTERN_TOKENS = (
    _ESCAPE,
    r"\\[bB]",
    rf"\[(?!\^\])(?:{_ESCAPE}|(?!--|&&|~~|\|\|)[^][\\])+\]",  # A class, without what some read as set operations.
    r"\((?:\?[:=!]|\?<[=!A-Za-z]|(?!\?))",  # The start of a group.
    r"\{[0-9]{1,4}(?:,[0-9]{0,4})?\}",
    r"[^\\[{(]",
)


def valid_parameters(schema: object) -> JsonObject:
    """The schema of a function's arguments, whose root DeepSeek wants to be `"type": "object"`."""
    if isinstance(schema, str):
        schema = parse_object(schema)
    root = schema if isinstance(schema, dict) else {}
    mended = _mend(root, root)
    declared = mended.get("type", ["object"])
    if declared != "object":
        if "object" not in declared:
            _describe(mended, "type", declared)
        mended["type"] = "object"
    return mended


def _mend(schema: JsonObject, root: JsonObject) -> JsonObject:
    mended: JsonObject = {}
    unusable = []
    for keyword, value in _modernised(schema).items():
        check = _KEYWORDS.get(keyword)
        if keyword == "$schema" and (schema is not root or value not in _KNOWN_DRAFTS):
            continue
        if check is None:
            mended[keyword] = value
        elif value is not None:
            try:
                mended[keyword] = check(value, root)
            except ValueError:
                unusable.append((keyword, value))
    for keyword, value in unusable:
        _describe(mended, keyword, value)
    return mended


def _describe(schema: JsonObject, keyword: str, value: object) -> None:
    schema["description"] = f"{schema.get('description', '')} ({keyword}: {to_text(value)})".lstrip()


def _modernised(schema: JsonObject) -> JsonObject:
    """Rewrite the forms of drafts 3 to 7 that 2020-12 refuses."""
    schema = dict(schema)
    for keyword in ("$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary"):
        schema.pop(keyword, None)  # They say nothing to the model, and would rebase `$ref`.
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema["items"] = schema.pop("additionalItems", None)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool):
            schema[flag] = schema.pop(bound, None) if schema[flag] else None
    if isinstance(schema.get("required"), bool):
        del schema["required"]  # The parent has taken it over.
    if isinstance(properties := schema.get("properties"), dict):
        flagged = [
            name for name, inner in properties.items() if isinstance(inner, dict) and inner.get("required") is True
        ]
        if flagged:
            schema["required"] = _as_list(schema.get("required") or [], schema) + flagged
    return schema


def _subschema(value: Any, root: JsonObject) -> JsonObject | bool:
    if isinstance(value, bool):
        return value
    if value in ("true", "false"):
        return bool(value == "true")
    if isinstance(value, dict):
        return _mend(value, root)
    if isinstance(value, str) and value.lower() in _TYPES:
        return {"type": _TYPES[value.lower()]}
    return {} if value is None else {"description": as_text(value)}


def _subschema_list(value: Any, root: JsonObject) -> list[JsonObject | bool]:
    if not value:
        raise ValueError
    return [_subschema(inner, root) for inner in _as_list(value, root)]


def _map_of(check: Callable[[Any, JsonObject], Any]) -> Callable[[Any, JsonObject], JsonObject]:
    def check_each(value: Any, root: JsonObject) -> JsonObject:
        if value != [] and not isinstance(value, dict):  # PHP and Lua write an empty object as [].
            raise ValueError
        return {name: check(inner, root) for name, inner in dict(value).items()}

    return check_each


_subschema_map = _map_of(_subschema)


def _pattern_map(value: Any, root: JsonObject) -> JsonObject:
    return {_pattern(pattern, root): inner for pattern, inner in _subschema_map(value, root).items()}


def _dependency(value: Any, root: JsonObject) -> object:
    return _names(value, root) if isinstance(value, list) else _subschema(value, root)


def _as_list(value: Any, root: JsonObject) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names(value: Any, root: JsonObject) -> list[str]:
    return list(dict.fromkeys(as_text(name) for name in _as_list(value, root) if name is not None))


def _type(value: Any, root: JsonObject) -> str | list[str]:
    names = [_TYPES.get("null" if name is None else as_text(name).lower(), "") for name in _as_list(value, root)]
    if not names or not all(names):
        raise ValueError
    return list(dict.fromkeys(names)) if isinstance(value, list) else names[0]


def _text(value: Any, root: JsonObject) -> str:
    return as_text(value)


def _literal(is_valid: Callable[[Any], bool]) -> Callable[[Any, JsonObject], Any]:
    """A number or a boolean, which may have been written in quotes."""

    def check(value: Any, root: JsonObject) -> Any:
        value = parse(value) if isinstance(value, str) else value
        if not is_valid(value):
            raise ValueError
        return value

    return check


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _pattern(value: Any, root: JsonObject) -> str:
    """Accept only syntax that every engine shares: DeepSeek's is not Python's."""
    if not isinstance(value, str) or not re.fullmatch(f"(?:{'|'.join(_PATTERN_TOKENS)})*", value):
        raise ValueError
    try:
        re.compile(re.sub(r"\\[pP]\{[LNPSZMC][a-z]?\}", r"\\w", re.sub(r"\(\?<(?=\w)", "(?P<", value)))
    except (re.error, OverflowError, RecursionError):
        raise ValueError from None
    return value


def _reference(value: Any, root: JsonObject) -> str:
    """DeepSeek fetches nothing, so only a pointer to a part of this schema can stand."""
    if not isinstance(value, str) or not re.fullmatch(r"#(?:/[^/]+)*", value):
        raise ValueError
    if not isinstance(_target(value, root), dict | bool):
        raise ValueError
    # DeepSeek reads it as a URI, so a name in Chinese or with a space must be escaped.
    return "#" + quote(unquote(value[1:]), safe="/$:@()", errors="replace")


def _target(reference: str, root: JsonObject) -> object:
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if re.fullmatch("0|[1-9][0-9]{0,8}", step) and int(step) < len(target) else None
        elif not isinstance(target, dict) or (step == "items" and isinstance(target.get("items"), list)):
            return None  # There is nothing to step into, or it is a list of items, which is about to be renamed.
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target


# Each check returns the keyword's value as it is valid, or raises ValueError if it cannot be mended.
_KEYWORDS: dict[str, Callable[[Any, JsonObject], Any]] = {
    keyword: check
    for check, keywords in (
        (_subschema, "items additionalItems additionalProperties contains propertyNames not if then else"),
        (_subschema, "unevaluatedItems unevaluatedProperties contentSchema"),
        (_subschema_list, "allOf anyOf oneOf prefixItems"),
        (_subschema_map, "properties $defs $def definitions dependentSchemas"),
        (_pattern_map, "patternProperties"),
        (_map_of(_dependency), "dependencies"),
        (_map_of(_names), "dependentRequired"),
        (_names, "required"),
        (_type, "type"),
        (_as_list, "enum examples"),
        (_text, "title description format $comment contentEncoding contentMediaType"),
        (_pattern, "pattern"),
        (_reference, "$ref $dynamicRef $recursiveRef"),
        (_literal(_is_number), "minimum maximum exclusiveMinimum exclusiveMaximum"),
        (_literal(lambda value: _is_number(value) and value > 0), "multipleOf"),
        (
            _literal(lambda value: _is_number(value) and 0 <= value < 2**63 and value == int(value)),
            "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
        ),
        (_literal(lambda value: isinstance(value, bool)), "uniqueItems deprecated readOnly writeOnly"),
    )
    for keyword in keywords.split()
}


def _with_parts(schema: JsonObject, change: Callable[[Any], Any]) -> JsonObject:
    """A valid schema with each schema directly inside it changed."""
    changed = dict(schema)
    for keyword, value in schema.items():
        check = _KEYWORDS.get(keyword)
        if check is _subschema:
            changed[keyword] = change(value)
        elif check is _subschema_list:
            changed[keyword] = [change(inner) for inner in value]
        elif check in (_subschema_map, _pattern_map):
            changed[keyword] = {name: change(inner) for name, inner in value.items()}
    return changed


def gemini_flavoured(schema: Any) -> Any:
    """Gemini refuses an array that does not say what it holds, and a required name that is not a property."""
    if not isinstance(schema, dict):
        return schema
    changed = _with_parts(schema, gemini_flavoured)
    if "array" in schema.get("type", ()) and not member(changed, "items"):
        options = [item for item in changed.get("prefixItems", ()) if isinstance(item, dict) and item]
        changed["items"] = {"anyOf": options} if options else {"type": "string"}  # It has no type for "anything".
    if not member(changed, "properties").keys() >= set(changed.get("required", ())):
        _describe(changed, "required", changed["required"])
        changed["required"] = [name for name in changed["required"] if name in changed.get("properties", ())]
    return changed


# Kimi checks each schema with github.com/MoonshotAI/walle, and one that fails makes the whole request a 400. What
# follows satisfies its rules of spring 2026. They have been loosened since, but not every host has the new ones.
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_KEYWORDS_OF_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern"),
    "number": ("minimum", "maximum"),
    "boolean": (),
    "null": (),
}
_ANNOTATIONS = {"description", "title"}
_MAX_ENUM = 1000


def moonshot_flavoured(schema: JsonObject) -> JsonObject:
    """A valid schema as Kimi takes it: one object at the root, references only into `$defs`, and types throughout."""
    names: dict[str, str] = {}  # For each reference, the name of its definition.
    waiting: list[str] = []

    def relinked(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        node = _with_parts({key: value for key, value in part.items() if key not in _DEFINITIONS}, relinked)
        reference = node.get("$ref", "#")
        if reference == "#":
            return node
        if reference not in names:
            name = re.sub(r"[^\w-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            names[reference] = f"{name}.{len(names)}" if name in names.values() else name
            waiting.append(reference)
        return node | {"$ref": f"#/$defs/{names[reference]}"}

    root = _flavoured(relinked(_as_one_object(schema)))
    definitions = {}
    for reference in waiting:  # A definition may add others to this list.
        definitions[names[reference]] = _flavoured(relinked(_resolved(reference, schema)))
    return root | {"$defs": definitions} if definitions else root


def _resolved(reference: str, root: JsonObject) -> JsonObject | bool:
    return _subschema(_target(reference, root), root)  # It may lie under an unknown keyword, where nothing was mended.


def _as_one_object(root: JsonObject) -> JsonObject:
    """Kimi wants a type at the root, and none beside a union or a reference. So the root takes their properties."""
    parts: list[Any] = [root]
    always = [root]  # The parts that apply whichever option is chosen.
    forms: dict[str, list[Any]] = {}
    choices, seen = [], {"#"}
    for part in parts:  # Each part adds those that it consists of.
        if not isinstance(part, dict):
            continue
        members = list(part.get("allOf", ()))
        if part.get("$ref", "#") not in seen:
            seen.add(part["$ref"])
            members.append(_resolved(part["$ref"], root))
        parts += [*members, *part.get("anyOf", ()), *part.get("oneOf", ())]
        if any(part is other for other in always):
            always += [inner for inner in members if isinstance(inner, dict)]
        elif part.get("required"):
            choices.append(part["required"])
        for name, form in part.get("properties", {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)

    merged = {key: value for key, value in root.items() if key not in ("$ref", "allOf", "anyOf", "oneOf", "enum")}
    if forms:
        properties = {name: options[0] if len(options) == 1 else {"anyOf": options} for name, options in forms.items()}
        merged["properties"] = properties | root.get("properties", {})
    if required := [name for part in always for name in part.get("required", ())]:
        merged["required"] = list(dict.fromkeys(required))
    if choices:
        _describe(merged, "each option also requires", choices)
    return merged


def _flavoured(part: object) -> JsonObject:
    node = dict(part) if isinstance(part, dict) else {}
    if len(node.get("allOf", ())) == 1 and node.keys() <= {"allOf", "default", *_ANNOTATIONS}:
        return _flavoured({"anyOf": node.pop("allOf")} | node)
    for keyword in ("propertyNames", "contains", "not"):
        if "$ref" in member(node, keyword):  # Kimi refuses a reference there, but it does not look into `allOf`.
            node[keyword] = {"allOf": [node[keyword]]}
    unions = [{keyword: node.pop(keyword)} for keyword in ("$ref", "anyOf", "oneOf") if keyword in node]
    if len(unions) == 1 and node.keys().isdisjoint(("properties", "enum")):
        return _union(node, unions[0])
    if unions:
        node["allOf"] = [*node.get("allOf", ()), *unions]
    return _typed(node)


def _union(node: JsonObject, union: JsonObject) -> JsonObject:
    """The type belongs in the options, and no keyword may stand on both levels. A reference stands alone."""
    shared = {"type": node.pop("type")} if "type" in node else {}
    if "$ref" in union:
        if not node:
            return union
        options = [union]
    else:
        options = union.get("anyOf") or union["oneOf"]
        options = [_flavoured(shared | option if isinstance(option, dict) else shared) for option in options]
    taken = {keyword for option in options for keyword in option} - _ANNOTATIONS
    for keyword in [keyword for keyword in node if keyword in taken or keyword == "required"]:
        _describe(node, keyword, node.pop(keyword))
    return _with_flavoured_parts(node) | {"anyOf": options}


def _typed(node: JsonObject) -> JsonObject:
    """A part has one type, to which all of its `enum` belongs. So one with several becomes a union."""
    declared = _as_list(node.pop("type", []), node)
    values = node.pop("enum", None) or []
    if len(values) > _MAX_ENUM or any(isinstance(value, dict | list) for value in values):
        _describe(node, "enum", values)
        values = []
    by_type: dict[str, list[Any]] = {}
    for value in values:
        kind = _JSON_TYPES.get(type(value), "null")
        by_type.setdefault("number" if kind == "integer" and "number" in declared else kind, []).append(value)
    constant = [_JSON_TYPES.get(type(node["const"]), "null")] if "const" in node else []
    hinted = [kind for kind, keywords in _KEYWORDS_OF_TYPE.items() if not node.keys().isdisjoint(keywords)]
    kinds = list(by_type or declared or constant or hinted or _KEYWORDS_OF_TYPE)

    node = _with_flavoured_parts(node)
    options: list[JsonObject] = [{"type": kind} | ({"enum": by_type[kind]} if values else {}) for kind in kinds]
    if len(options) == 1:
        return options[0] | node
    for option in options:
        keywords = _KEYWORDS_OF_TYPE.get(option["type"], _KEYWORDS_OF_TYPE["number"])
        option.update((keyword, node.pop(keyword)) for keyword in keywords if keyword in node)
    return node | {"anyOf": options}


def _with_flavoured_parts(node: JsonObject) -> JsonObject:
    node = dict(node)
    if "properties" in node:
        node["properties"] = {name: _flavoured(inner) for name, inner in node["properties"].items()}
    if "required" in node:
        node["required"] = [name for name in node["required"] if name in node.get("properties", ())]
    if isinstance(node.get("items"), bool):
        del node["items"]
    for keyword in ("items", "additionalProperties"):
        if member(node, keyword):
            node[keyword] = _flavoured(node[keyword])
    return node


_NOT_IN_STRICT = {"minLength", "maxLength", "minItems", "maxItems"}
_STRICT_FORMATS = (None, "email", "hostname", "ipv4", "ipv6", "uuid")
_NUMERIC_KEYWORDS = ("const", "default", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def can_be_strict(schema: JsonObject) -> bool:
    """Whether DeepSeek accepts this valid schema with `strict`. Its subset is much narrower than OpenAI's."""
    properties: JsonObject = schema.get("properties", {})
    definitions = [schema.get(keyword, {}) for keyword in _DEFINITIONS]
    return (
        schema.get("additionalProperties", False) is False
        and set(schema.get("required", properties)) == set(properties)
        and all(_fits(option) and isinstance(option.get("type"), str) for option in schema.get("anyOf", ()))
        and all(isinstance(group, dict) and all(map(_fits, group.values())) for group in (properties, *definitions))
    )


def _fits(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.keys() & _NOT_IN_STRICT:
        return False
    kind = schema.get("type")
    if kind == "object":
        is_typed = bool(schema.get("properties"))
    elif kind == "array":
        is_typed = _fits(schema.get("items"))
    elif kind:
        is_typed = all(_fits_scalar(schema, name) for name in (kind if isinstance(kind, list) else [kind]))
    else:
        is_typed = "anyOf" in schema or "$ref" in schema
    return is_typed and can_be_strict(schema)


def _fits_scalar(schema: JsonObject, kind: str) -> bool:
    if kind == "string":
        has_only_texts = all(isinstance(value, str) for value in schema.get("enum", ()))
        return has_only_texts and schema.get("format") in _STRICT_FORMATS
    numbers = [schema[keyword] for keyword in _NUMERIC_KEYWORDS if schema.get(keyword) is not None]
    if kind == "integer":
        return all(type(number) is int and abs(number) < 2**63 for number in numbers)
    if kind == "number":
        return all(type(number) in (int, float) for number in numbers)
    return kind in ("boolean", "null")
