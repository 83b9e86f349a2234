#!/bin/bash
# The HTTP/2 conformance suite. Its count of cases is in the test, so the version is pinned.
set -euo pipefail
command -v httpwg >/dev/null && exit
echo "Installing httpwg with cargo" >&2
cargo install --debug --locked httpwg-cli@0.2.5
