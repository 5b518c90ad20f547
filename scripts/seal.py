"""Records the present source of the agents and environments as released. Run it before committing an edit.

A run refuses to resume on code that differs from this record, and takes a new record for an upgrade.
"""

import json

from runner.fingerprint import source

if __name__ == "__main__":
    source.RELEASED.write_text(json.dumps(source.own_record(), indent=1) + "\n")
