#!/bin/bash
# A real two-node Slurm with eight pretend GPUs a node, kept in FOLDER. It ends on SIGTERM.
# usage: unshare --net slurm_cluster.sh FOLDER     (as root; the namespace has nothing but loopback)
set -eu
home=$(realpath "$1")
cd "$home"
ip link set lo up
ip address add 127.0.0.2/8 dev lo # the resolver ignores IPv4 while 127.0.0.1 is the only address
mkdir state spool gpus
for index in {0..7}; do mknod "gpus/$index" c 1 3; done
echo "Name=gpu Type=a100 File=$home/gpus/[0-7]" >gres.conf
(umask 077 && head -c 64 /dev/urandom >munge.key)

export SLURM_CONF=$home/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=bertforge
SlurmUser=root
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmctldPidFile=$home/controller.pid
SlurmdPidFile=$home/%n.pid
SlurmdSpoolDir=$home/spool/%n
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
WaitTime=1
NodeName=DEFAULT CPUs=64 RealMemory=512000 Gres=gpu:a100:8
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002
PartitionName=gpu Nodes=node[1-2] Default=YES State=UP
CONF

trap 'kill $(jobs -p); wait' EXIT
munged --foreground --force --socket=munge.socket --key-file="$home/munge.key" --pid-file="$home/munge.pid" \
    --seed-file="$home/munge.seed" &>munge.log &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &>controller.log &
for node in node1 node2; do slurmd -D -N $node &>$node.log & done
wait
