#!/usr/bin/env bash
# Runs the Python blocks of a Markdown page as one program, in a scratch folder. Usage: scripts/run_page.sh PAGE
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
sed -n '/^```python$/,/^```$/{/^```/!p}' "$1" >"$folder/page.py"
[ -s "$folder/page.py" ] || { echo "$1 has no Python blocks" >&2; exit 1; }
cd "$folder"
python page.py
