"""Checks each line of standard input against the OCSF schema and the profiles that it names."""

import json
import sys

from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema


def main() -> None:
    for line in sys.stdin.readlines():
        event = json.loads(line)
        metadata = event["metadata"]
        release = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=metadata["version"]))
        schema = release.get_class_schema("detection_finding", metadata["profiles"])
        for error in Draft202012Validator(schema).iter_errors(event):
            sys.exit(f"{error.json_path}: {error.message}")


if __name__ == "__main__":
    main()
