#!/usr/bin/env bash
# namespaces.sh MPIRUN PROGRAM: two ranks talk over TCP, between two new network namespaces that reach nothing else.
set -euo pipefail
self=$(realpath "$0")
PATH=$PATH:/usr/sbin:/sbin

case $1 in
  --agent) # what mpirun calls in place of ssh, with a host and a command
    shift 2
    exec nsenter --target "$FAR" --net --uts sh -c "$*"
    ;;
  --inside) shift ;;
  *)
    isolate=(unshare --map-root-user --net --uts)
    if ! "$1" --version | grep -q 'Open MPI' || ! "${isolate[@]}" ip link add near type veth peer name far; then
      echo "skipped: this needs Open MPI, ip, and the right to make network namespaces"
      exit 77
    fi
    exec "${isolate[@]}" "$self" --inside "$@"
    ;;
esac

unshare --net --uts sleep 300 &
export FAR=$!
trap 'kill $FAR' EXIT
until [[ $(readlink /proc/$FAR/ns/uts) != "$(readlink /proc/$$/ns/uts)" ]]; do sleep 0.05; done
ip link add near type veth peer name far netns $FAR
up() { echo "hostname $2 && ip address add $2/24 dev $1 && ip link set $1 up && ip link set lo up"; }
sh -c "$(up near 192.0.2.1)"
nsenter --target $FAR --net --uts sh -c "$(up far 192.0.2.2)"

export OMPI_MCA_plm=rsh OMPI_MCA_plm_rsh_agent="$self --agent" OMPI_MCA_btl=self,tcp
export OMPI_MCA_oob_tcp_if_include=192.0.2.0/24 OMPI_MCA_btl_tcp_if_include=192.0.2.0/24
"$1" --host 192.0.2.1,192.0.2.2 -n 2 "$2" '--test-case=*one process*,*several*,*checkpoint*'
read -r _ received _ < <(grep near: /proc/$$/net/dev)
echo "$received bytes came over the link"
((received > 2000000))
