# Runs one worker at the far end of srun or ssh. Neither passes on a signal or every exit code,
# so the end of standard input asks the worker to save and stop, and its code goes to standard output.
exec 3<&0
"$@" >&2 3<&- &
worker=$!
trap "" TERM PIPE
{ read -r _ <&3; kill -TERM $worker; sleep @@grace; kill -KILL $worker; } &>/dev/null 9>&- &
watcher=$!
disown
wait $worker
code=$?
kill -KILL $watcher 2>/dev/null
echo "cubit-exit $code"
exit $code
