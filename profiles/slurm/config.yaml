# The partition, the account and the size of requests are keys of the run's config: docs/slurm.md.
executor: slurm
jobs: 64
retries: 2 # each with twice the memory and time
slurm-requeue: true
slurm-pass-command-as-script: true # keeps paths out of a second round of shell quoting
slurm-init-seconds-before-status-checks: 15 # stages wait for each other; the default is 40
latency-wait: 60
