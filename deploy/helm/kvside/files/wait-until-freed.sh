#!/usr/bin/env bash
# Usage: wait-until-freed.sh NAMESPACE DAEMONSET. Runs in a pod, and ends once the DaemonSet is ready on all its nodes.
set -uo pipefail
readonly account=/var/run/secrets/kubernetes.io/serviceaccount
readonly url="https://kubernetes.default.svc/apis/apps/v1/namespaces/$1/daemonsets/$2?pretty=true"

field() { sed -n "s/^ *\"$1\": \([0-9]*\),\{0,1\}$/\1/p" <<<"$reply"; }

while true; do
  reply=$(echo "Authorization: Bearer $(<$account/token)" |
    curl --silent --show-error --fail --max-time 10 --cacert $account/ca.crt --header @- "$url")
  # Both counts are 0 until the controller has seen the DaemonSet.
  if [[ -n $(field observedGeneration) ]]; then
    echo "freed the arena on $(field numberReady) of $(field desiredNumberScheduled) nodes"
    [[ $(field numberReady) != "$(field desiredNumberScheduled)" ]] || exit 0
  fi
  sleep 2
done
