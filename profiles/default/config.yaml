# gsqflow judges results by their records and holds locks that die with the process.
# Snakemake's own lock and bookkeeping would only block the restart after a crash.
nolock: true
ignore-incomplete: true
rerun-triggers: [mtime]
scheduler: greedy
cores: all
