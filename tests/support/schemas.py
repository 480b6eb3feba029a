"""Fifty JSON Schemas, for a model that knows nothing to be steered through."""

_TEXT = {"type": "string", "maxLength": 8}
_DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def _record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _list(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SCHEMAS = [
    *({"type": kind} for kind in ("null", "boolean", "integer", "number", "string", ["boolean", "null"])),
    *(
        {"type": "string", "format": name}
        for name in ("date", "time", "date-time", "uuid", "ipv4", "duration")
    ),
    *(
        {"type": "string", "pattern": each}
        for each in (r"^[A-Z]{2}-\d{3}$", "^(é|ü|語)+$", r'^["\\/]{3}$', "^$")
    ),
    _TEXT,
    {"type": "string", "minLength": 5, "maxLength": 5},
    {"type": "integer", "minimum": -40, "maximum": -38},
    {"type": "integer", "exclusiveMinimum": 99, "exclusiveMaximum": 1000},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 500},
    {"type": "number", "minimum": 0.25, "maximum": 0.5},
    {"enum": ["a", 1, None, True, [1], {"k": "v"}]},
    {"const": {"nested": ["🎉", -1.5, "line\nbreak"]}},
    _list(_DIGIT),
    _list(_TEXT, 2, 2),
    _list(_list(_DIGIT, 1), 1),
    _list(_record(id=_DIGIT), 1),
    {"type": "array", "prefixItems": [_DIGIT, _TEXT, {"type": "boolean"}], "items": False, "minItems": 3},
    {"type": "array", "maxItems": 0},
    _record(),
    _record(name=_TEXT, age=_DIGIT),
    _record(**{'a "b"': _DIGIT, "ключ/": _TEXT, "": {"type": "null"}}),
    _record(a=_record(b=_record(c=_record(d=_list(_DIGIT))))),
    _record(**{f"field{index}": _DIGIT for index in range(15)}),
    _record(a=_DIGIT, b=_TEXT, c=_DIGIT) | {"required": ["b"]},
    _record(a=_DIGIT, b=_DIGIT) | {"required": []},
    {"type": "object", "additionalProperties": _DIGIT, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x[0-9]$": _DIGIT}, "additionalProperties": False},
    {"anyOf": [_DIGIT, _TEXT, {"type": "null"}]},
    {"anyOf": [_record(cat=_TEXT), _record(dog=_DIGIT)]},
    {"oneOf": [_record(kind={"const": "a"}, x=_DIGIT), _record(kind={"const": "b"}, y=_TEXT)]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 6}]},
    {"allOf": [_record(a={"type": "integer"}), {"properties": {"a": _DIGIT}}]},
    _record(home={"$ref": "#/$defs/place"}) | {"$defs": {"place": _record(city=_TEXT)}},
    _list({"$ref": "#/definitions/d"}, 1) | {"definitions": {"d": _DIGIT}},
    _record(value=_DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    _record(children=_list({"$ref": "#"}, 0, 1)),
    _record(n=_DIGIT | {"title": "N", "description": "A digit", "default": 1, "examples": [2]}),
    {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": ["integer", "string"],
        "enum": [1, "1", 1.5],
    },
]
