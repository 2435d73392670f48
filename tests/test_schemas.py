"""Tools' schemas for the models that take only a subset of JSON Schema."""

import copy
import json
import random
import re
import unittest

from deepseek_cursor_proxy.backends.completions.schemas import gemini_flavoured, moonshot_flavoured, valid_parameters

from .support.makers import TYPES, walle

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}
ANYTHING = [{"type": kind} for kind in ("object", "array", "string", "number", "boolean", "null")]
SCALARS = ("x", "y", 1, 2.5, True, None)
REFERENCES = ("#/$defs/A", "#/definitions/A", "#/definitions/用户")


def for_kimi(schema):
    return moonshot_flavoured(valid_parameters(schema))


def random_schema(rng, depth, may_refer=True):
    """A valid schema whose keywords fit its type. A reference leads to no other until a value is entered."""
    kinds = rng.sample(sorted(TYPES), rng.choice((1, 1, 1, 2, 3)))
    node = {"type": kinds if len(kinds) > 1 else kinds[0]} if rng.random() < 0.7 else {}

    def inner(may_refer=True):
        return random_schema(rng, depth - 1, may_refer) if depth and rng.random() < 0.9 else rng.random() < 0.8

    makers = {
        "description": lambda: "About it.",
        "default": lambda: rng.choice(SCALARS),
        "enum": lambda: rng.sample([*SCALARS, ["x"]], rng.randrange(4)),
        "propertyNames": inner,
        **{key: lambda: [inner(may_refer) for _ in range(rng.randint(1, 3))] for key in ("anyOf", "oneOf", "allOf")},
    }
    if may_refer:
        makers["$ref"] = lambda: rng.choice(REFERENCES)
    if "object" in kinds:
        makers["properties"] = lambda: {name: inner() for name in rng.sample("abc", 2)}
        makers["required"] = lambda: rng.sample("abc", 1)
        makers["additionalProperties"] = inner
    if "array" in kinds:
        makers["items"] = inner
    node |= {key: make() for key, make in makers.items() if rng.random() < (0.8 if key == "properties" else 0.2)}
    if "type" not in node and node.keys() & {"properties", "required", "additionalProperties", "items"}:
        node["type"] = kinds  # Otherwise the rewrite takes these keywords to mean the type.
    return node


def random_tool(rng):
    root = random_schema(rng, 2) | {"type": "object", "properties": {name: random_schema(rng, 2) for name in "ab"}}
    first, second, third = (random_schema(rng, 1, may_refer=False) for _ in REFERENCES)
    return valid_parameters(root | {"$defs": {"A": first}, "definitions": {"A": second, "用户": third}})


def random_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 2:
        return [random_value(rng, depth - 1)]
    return {name: random_value(rng, depth - 1) for name in rng.sample("abc", 2)} if kind == 3 else rng.choice(SCALARS)


def allows(schema, value, root):
    """JSON Schema's own rule, for the keywords of `random_schema`."""
    if isinstance(schema, bool):
        return schema
    kinds = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", TYPES)
    checks = [any(type(value) in TYPES[kind] for kind in kinds)]
    if "$ref" in schema:
        _, group, name = schema["$ref"].replace("%E7%94%A8%E6%88%B7", "用户").split("/")
        checks.append(allows(root[group][name], value, root))
    if "enum" in schema:
        checks.append(json.dumps(value) in map(json.dumps, schema["enum"]))
    for key, combine in (("allOf", all), ("anyOf", any), ("oneOf", any)):
        if key in schema:
            checks.append(combine(allows(one, value, root) for one in schema[key]))
    if isinstance(value, list):
        checks += [allows(schema.get("items", True), one, root) for one in value]
    if isinstance(value, dict):
        others = schema.get("additionalProperties", True)
        checks += [allows(schema.get("properties", {}).get(name, others), one, root) for name, one in value.items()]
        checks += [name in value for name in schema.get("required", ())]
    return all(checks)


class Kimi(unittest.TestCase):
    def test_any_valid_schema_passes_kimis_rules_and_each_reference_leads_somewhere(self):
        refused_before = 0
        for seed in range(250):
            schema = random_tool(random.Random(seed))
            before = copy.deepcopy(schema)
            sent = moonshot_flavoured(schema)
            self.assertIsNone(walle(sent), f"seed {seed}")
            self.assertEqual(schema, before)
            for reference in re.findall(r'"\$ref": "(.*?)"', json.dumps(sent)):
                self.assertIn(reference.removeprefix("#/$defs/"), sent["$defs"])
            refused_before += bool(walle(schema))
        self.assertGreater(refused_before, 200)

    def test_an_argument_that_the_tool_allows_is_still_allowed(self):
        allowed = 0
        for seed in range(250):
            rng = random.Random(seed)
            schema = random_tool(rng)
            sent = moonshot_flavoured(schema)
            for value in (random_value(rng) for _ in range(10)):
                if allows(schema["properties"]["a"], value, schema):
                    allowed += 1
                    self.assertTrue(allows(sent["properties"]["a"], value, sent), f"seed {seed}: {value}")
        self.assertGreater(allowed, 250)

    def test_a_plain_schema_is_left_alone(self):
        properties = {
            "a": {"$ref": "#/$defs/a"},
            "b": {"type": "array", "items": {"$ref": "#"}, "minItems": 1},
            "c": {"description": "A choice.", "default": None, "anyOf": [TEXT | {"enum": ["x"]}, NULL]},
            "definitions": NUMBER | {"enum": [1, 2.5]},
        }
        schema = {"type": "object", "properties": properties, "additionalProperties": {}, "$defs": {"a": TEXT}}
        self.assertEqual((for_kimi(schema), for_kimi({})), (schema, {"type": "object"}))

    def test_each_part_gets_the_nearest_form_that_kimi_takes(self):
        either = [{"required": ["b"]}, {"required": ["c"]}]
        shape = {"type": "object", "properties": {"b": TEXT, "c": TEXT}}
        array = {"type": "array", "items": TEXT}
        for name, (inner, expected) in {
            "no type": ({"description": "Any."}, {"description": "Any.", "anyOf": ANYTHING}),
            "true": (True, {"anyOf": ANYTHING}),
            "a type by its keywords": ({"minimum": 1}, NUMBER | {"minimum": 1}),
            "a constant": ({"const": 1}, {"type": "integer", "const": 1}),
            "an unknown required name": ({"required": ["b"]}, {"type": "object", "required": []}),
            "items as a boolean": ({"type": "array", "items": True}, {"type": "array"}),
            "an empty enum": (TEXT | {"enum": []}, TEXT),
            "null in an enum": (
                TEXT | {"enum": ["x", None]},
                {"anyOf": [TEXT | {"enum": ["x"]}, NULL | {"enum": [None]}]},
            ),
            "an enum of arrays": (array | {"enum": [["x"]]}, array | {"description": '(enum: [["x"]])'}),
            "a huge enum": (NUMBER | {"enum": [0] * 1001}, NUMBER | {"description": f"(enum: [{'0,' * 1000}0])"}),
            "a list of types": (
                {"type": ["array", "integer"], "items": TEXT, "minimum": 1, "default": 1},
                {"default": 1, "anyOf": [array, {"type": "integer", "minimum": 1}]},
            ),
            "a type beside options": (
                TEXT | {"oneOf": [{"minLength": 1}, True]},
                {"anyOf": [TEXT | {"minLength": 1}, TEXT]},
            ),
            "a keyword on both levels": (
                {"default": "x", "anyOf": [TEXT | {"default": "y"}]},
                {"description": '(default: "x")', "anyOf": [TEXT | {"default": "y"}]},
            ),
            "properties beside options": (shape | {"oneOf": either}, shape | {"allOf": [{"oneOf": either}]}),
            "a type beside a reference": ({"type": "object", "$ref": "#"}, {"$ref": "#"}),
            "words beside a reference": ({"title": "T", "$ref": "#"}, {"title": "T", "anyOf": [{"$ref": "#"}]}),
            "a reference in allOf": (
                {"title": "T", "allOf": [{"$ref": "#"}]},
                {"title": "T", "anyOf": [{"$ref": "#"}]},
            ),
        }.items():
            with self.subTest(name):
                self.assertEqual(for_kimi({"properties": {"a": inner}})["properties"]["a"], expected)

    def test_the_options_at_the_root_become_one_object(self):
        by_id = {"properties": {"id": NUMBER, "by": {"const": "id"}, "page": TEXT}, "required": ["id"]}
        by_name = {"properties": {"name": TEXT, "by": {"const": "name"}}, "required": ["name"]}
        schema = {
            "properties": {"page": NUMBER},
            "allOf": [{"$ref": "#/definitions/always"}, True],
            "oneOf": [by_id, {"$ref": "#/definitions/by_name"}, {"$ref": "#/definitions/by_name"}],
            "definitions": {"always": {"required": ["by"]}, "by_name": by_name},
        }
        by = {"anyOf": [TEXT | {"const": "id"}, TEXT | {"const": "name"}]}
        expected = {
            "type": "object",
            "properties": {"page": NUMBER, "id": NUMBER, "by": by, "name": TEXT},
            "required": ["by"],
            "description": '(each option also requires: [["id"],["name"]])',
        }
        self.assertEqual(for_kimi(schema), expected)

    def test_references_lead_into_defs_under_names_of_their_own(self):
        references = {"a": {"$ref": "#/$defs/a"}, "b": {"$ref": "#/components/a"}}
        node = {"type": "dict", "properties": {"next": {"$ref": "#/components/a"}}}
        sent = for_kimi({"properties": references, "$defs": {"a": NULL, "unused": NULL}, "components": {"a": node}})
        moved = {"$ref": "#/$defs/a.1"}
        self.assertEqual(sent["properties"], references | {"b": moved})
        self.assertEqual(sent["$defs"], {"a": NULL, "a.1": {"type": "object", "properties": {"next": moved}}})

    def test_nested_unions_do_not_multiply(self):
        inner = TEXT
        for _ in range(20):
            inner = {"type": ["array", "null"], "items": inner, "anyOf": [{"minItems": 1}, {"maxItems": 0}]}
        self.assertLess(len(json.dumps(for_kimi({"properties": {"a": inner}}))), 10_000)


class Gemini(unittest.TestCase):
    def test_every_array_says_what_it_holds_and_only_properties_are_required(self):
        array = {"type": "array"}
        for name, (inner, expected) in {
            "no items": (array, array | {"items": TEXT}),
            "empty items": ({"type": ["array", "null"], "items": {}}, {"type": ["array", "null"], "items": TEXT}),
            "in an array": (array | {"items": array}, array | {"items": array | {"items": TEXT}}),
            "in an option": ({"anyOf": [array, True]}, {"anyOf": [array | {"items": TEXT}, True]}),
            "a tuple": (
                array | {"prefixItems": [NUMBER, True]},
                array | {"prefixItems": [NUMBER, True], "items": {"anyOf": [NUMBER]}},
            ),
            "an unknown required name": (
                {"properties": {"b": TEXT}, "required": ["b", "c"]},
                {"properties": {"b": TEXT}, "required": ["b"], "description": '(required: ["b","c"])'},
            ),
            "left alone: a required property": ({"properties": {"b": TEXT}, "required": ["b"]},) * 2,
            "left alone: its own items": (array | {"items": NUMBER}, array | {"items": NUMBER}),
            "left alone: data": ({"default": array}, {"default": array}),
        }.items():
            with self.subTest(name):
                self.assertEqual(gemini_flavoured({"properties": {"a": inner}}), {"properties": {"a": expected}})
