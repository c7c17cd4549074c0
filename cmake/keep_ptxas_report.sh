#!/bin/sh
# Runs the given nvcc command, and moves what ptxas says of registers and spills to OBJECT.ptxas.

for argument; do
  [ "$previous" = -o ] && report=$argument.ptxas
  previous=$argument
done
[ -n "$report" ] || exec "$@"

"$@" 2>"$report"
status=$?
grep -v -e '^ptxas info' -e 'bytes stack frame' "$report" >&2
exit $status
