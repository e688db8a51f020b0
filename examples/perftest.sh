#!/usr/bin/env bash
# Runs unmodified perftest, a server and a client, over the software NIC.
# Usage: perftest.sh [PATH_TO_ANYVERBS]
set -euo pipefail

# perftest's server listens on every interface, so where the system allows it we use a network that has only loopback.
isolated=(unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh env DEMO_ISOLATED=1)
if [[ ! -v DEMO_ISOLATED ]] && "${isolated[@]}" test -x "$0" 2>/dev/null; then exec "${isolated[@]}" "$0" "$@"; fi

anyverbs=${1:-anyverbs}
export ANYVERBS_FABRIC=demo-$$
server=
trap '[[ -z $server ]] || kill "$server" 2>/dev/null' EXIT

# has_socket PORT [STATE]: whether a TCP socket has that local port. State 0A is listening.
has_socket() { grep -qsE "^ *[0-9]+: [0-9A-F]+:$(printf %04X "$1") [0-9A-F:]+ ${2:-}" /proc/net/tcp /proc/net/tcp6; }

# measure PROGRAM [ARGUMENT...]. perftest exchanges addresses over TCP; the data then crosses the software NIC.
measure() {
    local port=$((20000 + RANDOM % 10000)) status=0 report
    while has_socket $port; do ((++port)); done
    local command=(timeout 60 "$anyverbs" run -- "$@" --CPU-freq --port "$port")

    printf '\n$ anyverbs run -- %s &\n$ anyverbs run -- %s 127.0.0.1\n' "$*" "$*"
    "${command[@]}" >/dev/null &
    server=$!
    until has_socket $port 0A; do
        kill -0 $server 2>/dev/null || { echo "The server did not start. Try: anyverbs doctor" >&2 && exit 1; }
        sleep 0.05
    done
    report=$("${command[@]}" 127.0.0.1) || status=$?
    ((status == 0)) || { echo "$report" >&2 && exit "$status"; }
    wait $server
    server=
    grep -A 1 '#bytes' <<<"$report"
}

echo '$ anyverbs devices'
"$anyverbs" devices
measure ib_send_lat --size 8 --iters 10000
measure ib_write_lat --size 8 --iters 10000
measure ib_send_bw --size 1048576 --iters 2000
measure ib_write_bw --size 1048576 --iters 2000
