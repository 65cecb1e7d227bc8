# A TPU serves one process. After a broken connection, the last worker may still be saving.
exec 9>"$HOME/.cubit-tpu.lock"
flock -n 9 || { echo "Waiting for an earlier job on this slice to end." >&2; flock -w 900 9; } || exit @@mistake
bash -ec @@setup >&2 </dev/null 9>&- || { echo "cubit-exit @@bug"; exit @@bug; }
# The log outlives the connection.
CUBIT_CLUSTER=tpu bash -c @@worker worker @@command 2> >(tee -ap "$HOME/@@name.log" >&2 9>&-)
