#!/usr/bin/env bash
# Usage: machine-enter.sh PID COMMAND...
# Runs COMMAND in the namespaces and cgroups of a machine, whose first process machine.sh has printed.
set -euo pipefail
while IFS=: read -r _ name path; do
  name=${name#name=}
  echo $$ >"/sys/fs/cgroup/${name:-unified}$path/cgroup.procs"
done <"/proc/$1/cgroup"
exec nsenter --target "$1" --mount --net --pid --ipc --uts --cgroup \
  env -i HOME=/root PATH=/usr/sbin:/usr/bin:/repo/build-package/programs/bin "${@:2}"
