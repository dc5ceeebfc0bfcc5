#!/usr/bin/env bash
# Usage: machine.sh ROOT
# Makes a machine of the root file system ROOT, with namespaces and cgroups of its own, and a network that is only loopback.
# It prints the id of its first process, for machine-enter.sh, and ends with all its processes when its input does.
# The repository is at /repo. That, /sys and /proc/sys are read-only, but for the settings of the machine's own network.
set -euo pipefail
readonly root=$1

remove_groups() {
  # The kernel refuses until the last process of a group has gone.
  for _ in {1..100}; do
    find "${groups[@]}" -depth -type d -delete 2>/dev/null || true
    [[ -n $(ls -d "${groups[@]}" 2>/dev/null) ]] || return 0
    sleep 0.1
  done
}

if [[ ${2:-} != inside ]]; then
  [[ -d /sys/fs/cgroup/memory ]] || { echo "machine.sh: this host must have cgroups of version 1" >&2 && exit 2; }
  groups=()
  while IFS=: read -r _ name path; do
    name=${name#name=}
    group=/sys/fs/cgroup/${name:-unified}${path%/}/kvside-test-$$
    mkdir "$group"
    groups+=("$group")
    trap remove_groups EXIT
    case $name in
    cpuset) for file in cpuset.{cpus,mems}; do cat "$group/../$file" >"$group/$file"; done ;;
    memory) echo 5G >"$group/memory.limit_in_bytes" ;;
    esac
  done </proc/self/cgroup
  (
    for group in "${groups[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
    exec unshare --mount --net --pid --ipc --uts --cgroup --fork --kill-child "$0" "$root" inside
  )
  exit
fi

read -r pid _ </proc/self/stat
repository=$(realpath "$(dirname "$0")/../..")
mount --bind "$root" "$root"
cd "$root"
mkdir -p repo host
mount --bind -o ro "$repository" repo
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
mount -t sysfs -o ro sysfs sys
mount -t tmpfs tmpfs sys/fs/cgroup
while IFS=: read -r _ name _; do
  folder=${name#name=}
  folder=sys/fs/cgroup/${folder:-unified}
  mkdir "$folder"
  if [[ -z $name ]]; then
    mount -t cgroup2 none "$folder"
  else
    mount -t cgroup -o "${name/name=/none,name=}" cgroup "$folder"
  fi
done </proc/self/cgroup

mount -t tmpfs -o mode=755 tmpfs dev
mkdir dev/{pts,shm,mqueue}
cp -a /dev/{null,zero,full,random,urandom,tty,kmsg} dev/
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mount -t tmpfs -o size=2g tmpfs dev/shm
mount -t tmpfs -o mode=755 tmpfs run

ip link set lo up
hostname machine
echo '127.0.0.1 localhost machine' >etc/hosts
: >etc/resolv.conf
pivot_root . host
cd /
hash -r
umount --lazy /host
mount --make-rshared /
echo "$pid"
exec catatonit -- cat
