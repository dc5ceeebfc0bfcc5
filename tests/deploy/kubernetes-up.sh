#!/usr/bin/env bash
# Usage: kubernetes-up.sh SANDBOX_IMAGE IMAGE_ARCHIVE...
# Makes a machine of machine.sh into a Kubernetes cluster of one node, with containerd, kube-proxy and CoreDNS.
# Nothing in it enforces a network policy. Each program logs to /var/log/PROGRAM.log.
set -euo pipefail
[[ $(hostname) == machine ]] || { echo "kubernetes-up.sh: run it in a machine of machine.sh" >&2 && exit 2; }
readonly node=198.18.0.1 pods=198.18.0.0/24 services=198.18.1.0/24 config=/root/.kube/config

start() { setsid --fork "$@" </dev/null >"/var/log/$1.log" 2>&1; }
wait_for() {
  for _ in {1..900}; do
    ! "$@" &>/dev/null || return 0
    sleep 0.2
  done
  "$@"
}

mkdir -p /etc/kubernetes /etc/cni/net.d
cd /etc/kubernetes

ip link add cni0 address 02:00:00:00:00:01 type bridge
ip address add $node/24 dev cni0
ip link set cni0 up
ip route add $services dev cni0
cat >/etc/cni/net.d/10-pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "$pods"}}]}
END

# A host may lack CAP_SYS_RESOURCE, so nothing here asks for a lower OOM score or a higher limit.
cat >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$1"
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
END
start containerd --config containerd.toml

token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens
openssl genrsa -out accounts.key 2048
start etcd --data-dir /run/etcd
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --bind-address=$node --advertise-address=$node \
  --token-auth-file=tokens --authorization-mode=RBAC --service-cluster-ip-range=$services \
  --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://kubernetes.default.svc \
  --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
kubectl config set-cluster test --server=https://$node:6443 --insecure-skip-tls-verify
kubectl config set-credentials admin --token="$token"
kubectl config set-context test --cluster=test --user=admin
kubectl config use-context test

wait_for ctr version
for archive in "${@:2}"; do ctr --namespace k8s.io images import "$archive"; done
wait_for kubectl get --raw /readyz

start kube-controller-manager --kubeconfig=$config --leader-elect=false --secure-port=0 \
  --service-account-private-key-file=accounts.key --root-ca-file=certs/apiserver.crt
start kube-scheduler --kubeconfig=$config --leader-elect=false --secure-port=0
start kube-proxy --kubeconfig=$config --proxy-mode=nftables --cluster-cidr=$pods --oom-score-adj=0 \
  --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
cat >Corefile <<END
.:53 {
  bind $node
  kubernetes cluster.local {
    kubeconfig $config test
  }
}
END
start coredns -conf Corefile

# The kubelet insists on these settings of the kernel, which are the host's. Plain files take their place in the machine.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  path=${setting%=*}
  echo "${setting#*=}" >"${path#*/}"
  mount --bind "${path#*/}" "/proc/sys/$path"
done
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $node
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
clusterDNS: [$node]
clusterDomain: cluster.local
evictionHard: {memory.available: 10Mi}
failSwapOn: false
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
maxOpenFiles: 20000
oomScoreAdj: 0
protectKernelDefaults: true
resolvConf: ""
syncFrequency: 3s
END
start kubelet --config=kubelet.yaml --kubeconfig=$config --node-ip=$node
wait_for kubectl wait --for=condition=Ready node/machine
wait_for kubectl get serviceaccount default
