#!/bin/sh
# Makes the guest a node. With no kube-proxy, socat leads the cluster's first address to the host.
# usage: kubelet.sh KUBELET_PORT API_PORT COLLECTOR_PORT
set -eu
device=$(basename /sys/class/net/e*)
ip link set "$device" up
ip address add 10.0.2.15/24 dev "$device"
ip address add 10.96.0.1/32 dev lo
systemd-run --quiet socat TCP-LISTEN:443,bind=10.96.0.1,fork "TCP:10.0.2.2:$2"
systemd-run --quiet socat TCP-LISTEN:4318,bind=10.96.0.1,fork "TCP:10.0.2.2:$3"

mkdir -p /etc/cni/net.d /etc/containerd
rm -f /etc/cni/net.d/*
echo '{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}' >/etc/cni/net.d/pods.conflist
cat >>/etc/containerd/config.toml <<END
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/my-agent:latest"
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = true }
END
systemctl restart containerd
sh /mnt/tests/node/image.sh
for image in /srv/agent.tar /mnt/turnguard.tar; do
  ctr --namespace k8s.io images import $image
done

cp /mnt/kubernetes/kubelet /usr/local/bin/
sed 's/127.0.0.1/10.0.2.2/' /mnt/kubeconfig >/etc/kubeconfig
cat >/etc/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
port: $1
cgroupDriver: systemd
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 10Mi}
END
# The API server finds the kubelet by this name, on the port that QEMU forwards.
systemd-run --quiet --unit kubelet kubelet --config /etc/kubelet.yaml --kubeconfig /etc/kubeconfig \
  --hostname-override localhost --node-ip 10.0.2.15 --housekeeping-interval 60s
