#!/usr/bin/env bash
# What tools/test-rdma runs inside its virtual machine. The arguments are the build folder and a GoogleTest filter.
set -euo pipefail
[[ $PPID == 1 && -x /busybox ]] || { echo "this is run by tools/test-rdma" >&2 && exit 2; }
export PATH=/usr/sbin:/usr/bin
readonly build=$1 filter=$2

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
mount -t tmpfs -o size=3g shm /dev/shm

# Jumbo frames give RoCE its largest packet.
ip link add v0 mtu 9000 type veth peer name v1 mtu 9000
ip address add 192.0.2.1/24 dev v0
ip link add island0 mtu 9000 type veth peer name island1 mtu 9000
ip link add w0 mtu 9000 type veth peer name w1 mtu 9000
for interface in lo v0 v1 w0 w1 island0 island1; do ip link set $interface up; done
rdma link add rxe0 type rxe netdev v0
rdma link add rxe1 type rxe netdev island0
rdma link add rxe2 type rxe netdev w0
# Within one machine, soft-RoCE delivers UCX's handshake only between link-local addresses.
export UCX_IB_GID_INDEX=0
# With this, every sidecar of a test that listens gets --transport rdma, and so refuses to move payload over TCP.
export KVSIDE_TEST_RDMA=rxe0

passed=0 failed=0 skipped=0
run() {
  local tests test verdict started
  tests=$("$1" --gtest_list_tests --gtest_filter="$filter" | awk '/^[^ ]+\.( |$)/ { suite = $1 } /^  / { print suite $1 }')
  for test in $tests; do
    started=$SECONDS
    if ! timeout -k 5 900 "$1" --gtest_filter="$test" >/tmp/output 2>&1; then
      verdict=FAILED failed=$((failed + 1))
    elif grep -qF '[  SKIPPED ]' /tmp/output; then
      verdict=skipped skipped=$((skipped + 1))
    else
      verdict=ok passed=$((passed + 1))
    fi
    [[ $verdict != FAILED ]] || cat /tmp/output
    echo "$verdict $test ($((SECONDS - started)) s)"
  done
}

run "$build/tests/kvside-tests"
# The device has no counter for reads. They are the packets that are neither a send, as in UCX's handshakes, nor its
# acknowledgement. One holds up to 4 KiB.
readonly counters=/sys/class/infiniband/rxe0/ports/1/hw_counters
packets=$(<$counters/rcvd_pkts) sends=$(<$counters/rdma_sends) tcp=$(</sys/class/net/lo/statistics/rx_bytes)
echo "rxe0 counted $packets packets and $sends sends; TCP carried $tcp bytes"
if ((passed != 0 && (packets - 2 * sends) * 4096 <= tcp)); then
  echo "FAILED: RDMA reads did not carry the bytes"
  failed=$((failed + 1))
fi
# These come last, since some use TCP on purpose.
run "$build/tests/kvside-rdma-tests"
echo "$passed passed, $failed failed, $skipped skipped"
