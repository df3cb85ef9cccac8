#!/usr/bin/env bash
# slurm.sh STATE_FOLDER COMMAND...: run COMMAND with a private one-node Slurm that has two fake GPUs.
# The daemons get their own network (loopback only), mounts and process tree, and end with COMMAND.
# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail

if [ $$ != 1 ]; then
  exec unshare --pid --fork --kill-child --mount-proc --net bash "$0" "$@"
fi

state=$1
shift
node=$(hostname -s)
mkdir -p "$state"
ip link set lo up
# With 127.0.0.1 as the only address, glibc takes the machine to have no IPv4 at all.
ip address add 127.0.0.2/8 dev lo
# Private copies of the default paths spare every client its own settings.
for folder in /etc/slurm /etc/munge /run /var/lib/munge /var/log/munge; do
  mount -t tmpfs -o mode=755 tmpfs "$folder"
done
mkdir /run/munge

for gpu in a b; do
  mknod "/run/gpu-$gpu" c 1 3
  echo "Name=gpu Type=fake File=/run/gpu-$gpu" >>/etc/slurm/gres.conf
done
cat >/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/node.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
AuthInfo=cred_expire=5
MinJobAge=3600
GresTypes=gpu
NodeName=$node NodeAddr=127.0.0.1 CPUs=8 RealMemory=32000 Gres=gpu:fake:2
PartitionName=plain Nodes=$node Default=YES
PartitionName=accelerated Nodes=$node
END

mungekey --create
munged
slurmctld
slurmd
for _ in {1..150}; do
  if sinfo --noheader --format %T 2>/dev/null | grep -qx idle; then
    "$@"
    exit
  fi
  sleep 0.2
done
echo "Slurm did not start: see the logs in $state" >&2
exit 1
