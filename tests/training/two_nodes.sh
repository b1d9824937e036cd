# Run a command on a cluster of two Ray nodes that can reach each other and nothing else.
# Usage, in new network, mount and process namespaces: two_nodes.sh HIDDEN HEAD_CORES WORKER_CORES COMMAND...
# The worker node cannot see the directory HIDDEN. The command finds in START_WORKER_NODE how to start it again.
set -eu
hidden=$1 head_cores=$2 worker_cores=$3
shift 3

mount -t tmpfs tmpfs /run
ip netns add worker
ip link add eth0 type veth peer name eth0 netns worker
ip address add 10.0.0.1/24 dev eth0
ip -n worker address add 10.0.0.2/24 dev eth0
for link in lo eth0; do
    ip link set $link up
    ip -n worker link set $link up
done

# Without these, `ray start` reports to its makers and asks the cloud metadata addresses.
export HOME=/run RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
echo '{}' >/run/ray_bootstrap_config.yaml
export RAY_TMPDIR=/run RAY_AUTH_MODE=token RAY_AUTH_TOKEN=test GLOO_SOCKET_IFNAME=eth0
unset RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER # An earlier local Ray may have set it, to stay on loopback.
node="ray start --object-store-memory 200000000"

$node --head --node-ip-address 10.0.0.1 --num-cpus "$head_cores" --include-dashboard=false
export START_WORKER_NODE="ip netns exec worker sh -c \"mount -t tmpfs tmpfs '$hidden' && cd / &&
    $node --address 10.0.0.1:6379 --node-ip-address 10.0.0.2 --num-cpus $worker_cores\""
sh -c "$START_WORKER_NODE"
RAY_ADDRESS=10.0.0.1:6379 "$@"
