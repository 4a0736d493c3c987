"""Reads [[schema, answer], ...] as JSON, and fails unless every answer is JSON that its schema accepts."""

import json
import sys

from jsonschema import Draft202012Validator

for schema, answer in json.load(sys.stdin):
    try:
        Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(json.loads(answer))
    except Exception as error:
        sys.exit(f"{answer!r} does not fit {schema}: {error}")
