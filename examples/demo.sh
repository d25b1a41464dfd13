#!/bin/sh
# A run fails, is resumed, and reports what both tries used. It needs no API key.
set -eu

cd "$(dirname "$0")"
RUNTALLY_HOME=$(mktemp -d)
export RUNTALLY_HOME
trap 'rm -rf "$RUNTALLY_HOME"' EXIT
unset RUNTALLY_EXECUTOR RUNTALLY_ACCOUNTING RUNTALLY_DB

echo "No model is called here: the scripts report sample usage, 40/4 and 60/6 tokens."

printf '\n$ runtally run demo\n'
status=0
runtally run demo || status=$?
if [ "$status" -ne 1 ]; then
  echo "The first run was meant to fail, and exited with $status." >&2
  exit 1
fi

printf '\n$ runtally resume last\n'
runtally resume last

printf '\n%s\n' "plan ran once, and the total covers both invocations."
