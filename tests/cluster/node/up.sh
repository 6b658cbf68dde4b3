#!/bin/bash
# Real single-node Kubernetes. Control plane: netns $NS. Node (containerd, kubelet, kube-proxy): a user namespace
# mapped to unprivileged ids, with its own net/mount/pid namespaces, joined to $NS by a veth. No route out.
# Usage: up.sh DIR      (the folder given to install.sh; every DIR/images/*.tar is loaded)
set -euo pipefail
H=$(realpath "$1"); S=$H/state; NS=${NS:-lorimer-test}; B=$H/env/bin; BASE=300000
export PATH=$H/containerd:$B:/usr/sbin:/usr/bin:/sbin:/bin
# Image volumes are off by default in this release, and work only if install.sh has fetched containerd 2.
[ -d $H/containerd ] && IMAGE_VOLUMES=true || IMAGE_VOLUMES=false
mkdir -p $S/{pki,log,node/{varlib,varlog,cni}}; cd $S
bg() { local n=$1; shift; setsid env -i PATH=$PATH nsenter --net=/run/netns/$NS "$@" >log/$n.log 2>&1 </dev/null & echo $! >$n.pid; }
ip netns add $NS; ip -n $NS link set lo up
ip -n $NS link add br0 type bridge; ip -n $NS addr add 10.77.0.1/24 dev br0; ip -n $NS link set br0 up
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj /CN=k8s -keyout pki/tls.key -out pki/tls.crt \
  -addext subjectAltName=IP:10.77.0.1,IP:10.96.0.1,IP:127.0.0.1,DNS:kubernetes.default.svc 2>/dev/null
openssl genrsa -out pki/sa.key 2048 2>/dev/null
T=$(openssl rand -hex 16); echo "$T,admin,admin,system:masters" >pki/tokens.csv
cat >kubeconfig <<E
apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: "https://10.77.0.1:6443", certificate-authority: $S/pki/tls.crt}}]
users: [{name: u, user: {token: $T}}]
contexts: [{name: c, context: {cluster: c, user: u, namespace: default}}]
current-context: c
E
bg etcd etcd --data-dir $S/etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
bg apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.77.0.1 --bind-address=10.77.0.1 \
  --tls-cert-file=pki/tls.crt --tls-private-key-file=pki/tls.key --token-auth-file=pki/tokens.csv --authorization-mode=RBAC \
  --service-account-key-file=pki/sa.key --service-account-signing-key-file=pki/sa.key --service-account-issuer=https://kubernetes.default.svc \
  --service-cluster-ip-range=10.96.0.0/24 --kubelet-preferred-address-types=InternalIP \
  --feature-gates=SizeBasedListCostEstimate=false,ImageVolume=$IMAGE_VOLUMES --kubelet-client-certificate=pki/tls.crt --kubelet-client-key=pki/tls.key
cat >node/cni/10-br.conflist <<E
{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"bridge","bridge":"cni0","isGateway":true,"hairpinMode":true,
 "ipam":{"type":"host-local","ranges":[[{"subnet":"10.78.0.0/24"}]],"routes":[{"dst":"0.0.0.0/0"}]}}]}
E
cat >node/containerd.toml <<E
version = 2
root = "/var/lib/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
  address = "$S/node/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:local"
  disable_cgroup = true
  disable_apparmor = true
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$S/node/cni"
  [plugins."io.containerd.grpc.v1.cri".registry.mirrors."10.77.0.1:5000"]
    endpoint = ["http://10.77.0.1:5000"]
E
cat >node/kubelet.yaml <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true, ImageVolume: $IMAGE_VOLUMES}
containerRuntimeEndpoint: unix://$S/node/containerd.sock
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
resolvConf: ""
clusterDNS: [10.77.0.1]
clusterDomain: cluster.local
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
maxPods: 250
runtimeRequestTimeout: 10m # on a busy machine, unpacking the stage image takes longer than the default
evictionHard: {memory.available: 100Mi}
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}, x509: {clientCAFile: $S/pki/tls.crt}}
authorization: {mode: AlwaysAllow}
E
cat >node/init.sh <<E
set -e
mount --make-rshared /
mount -t proc proc /proc; mount -t tmpfs tmpfs /run
mount --bind $S/node/varlib /var/lib; mount --bind $S/node/varlog /var/log
hostname node1; ip link set lo up
until ip link show eth0 >/dev/null 2>&1; do sleep .05; done
ip addr add 10.77.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 10.77.0.1
containerd -c $S/node/containerd.toml >/var/log/containerd.log 2>&1 &
until [ -S $S/node/containerd.sock ] && [ -e $S/api-ready ]; do sleep .1; done
kubelet --config $S/node/kubelet.yaml --kubeconfig $S/kubeconfig --node-ip 10.77.0.2 >/var/log/kubelet.log 2>&1 &
kube-proxy --kubeconfig $S/kubeconfig --proxy-mode iptables --cluster-cidr 10.78.0.0/24 --conntrack-max-per-core 0 \
  --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --feature-gates KubeletInUserNamespace=true >/var/log/kube-proxy.log 2>&1 &
while :; do sleep 3600 & wait \$!; done
E
chown -R $BASE:$BASE node
# Root inside must NOT be the machine's root: otherwise kubelet's writes to vm.* and kernel.panic* would succeed.
bg node unshare --user --keep-caps --net --mount --uts --ipc --pid --fork --kill-child bash -c \
  "until grep -q . /proc/self/gid_map; do sleep .05; done; exec setpriv --reuid 0 --regid 0 --clear-groups --inh-caps=-all --ambient-caps=-all bash $S/node/init.sh"
U=$(cat node.pid); until P=$(pgrep -P $U) && [ "$(readlink /proc/$U/ns/user)" != "$(readlink /proc/self/ns/user)" ]; do sleep .05; done
echo $P >node-init.pid; echo "0 $BASE 65536" >/proc/$P/uid_map; echo "0 $BASE 65536" >/proc/$P/gid_map
ip -n $NS link add node1 type veth peer name eth0 netns $P; ip -n $NS link set node1 master br0 up
ip -n $NS route add 10.78.0.0/24 via 10.77.0.2; ip -n $NS route add 10.96.0.0/24 via 10.77.0.2
k() { ip netns exec $NS env -i $B/kubectl --cache-dir $S/kcache --kubeconfig $S/kubeconfig "$@"; }
w() { for _ in $(seq 60); do "$@" >/dev/null 2>&1 && return; sleep .3; done; echo "timed out: $*" >&2; return 1; }
w k get --raw /readyz; touch api-ready; echo "api ready ${SECONDS}s"
bg kcm kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port=0 --service-account-private-key-file=pki/sa.key --root-ca-file=pki/tls.crt
bg scheduler kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port=0
printf '.:53 {\n bind 10.77.0.1\n kubernetes cluster.local {\n  kubeconfig %s c\n }\n}\n' $S/kubeconfig >Corefile
bg coredns $H/env2/bin/coredns -conf Corefile
images() { ctr -a node/containerd.sock -n k8s.io images "$@" >/dev/null; }
for t in $H/images/*.tar; do images import --no-unpack $t; done
images tag docker.io/library/debian:bookworm docker.io/library/python:3.12-bookworm # the built-in tasks' base
w k wait --for=condition=Ready node/node1 --timeout=1s
# This kubelet does not measure its disk, so it would have none for a pod to request.
k patch node node1 --subresource=status --patch '{"status": {"capacity": {"ephemeral-storage": "500Gi"}}}' >/dev/null
w k get sa default; echo "node ready ${SECONDS}s"
