# Every web gives the same figures, so the rules take the largest, and never add webs up.
groups:
  - name: towline
    rules:
      - alert: TowlineDown
        expr: max by (job) (up{job="towline"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Towline web answers, or its database does not.
      - alert: TowlineLeftInMaintenance
        expr: max by (job) (towline_maintenance) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Towline has been down for maintenance for an hour. `towline up` ends that.
      - alert: TowlineNoWorker
        expr: >-
          max by (job) (towline_workers_online) == 0
          and on (job) max by (job) (towline_jobs_ready) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting, and no worker is online.
      - alert: TowlineJobWaitsTooLong
        expr: max by (job) (towline_oldest_ready_job_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job has been due for {{ $value | humanizeDuration }}. `towline jobs --status queued` says why.
      - alert: TowlineJobsFailing
        expr: >-
          max by (job) (increase(towline_jobs_ended_total{status="failed"}[15m])) >= 5
          and on (job)
          max by (job) (increase(towline_jobs_ended_total{status="failed"}[15m]))
          > 0.05 * max by (job) (increase(towline_jobs_ended_total{status="done"}[15m]))
        labels: {severity: warning}
        annotations:
          summary: About {{ $value | printf "%.0f" }} jobs have failed in 15 minutes.
      - alert: TowlineWorkerBlocked
        expr: max by (job) (towline_workers_blocked) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker takes no jobs, most often for a full disk. `towline workers` says why.
      - alert: TowlineDefinitionsDiffer
        expr: max by (job) (towline_workers_drifted) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A worker defines a job type differently from the web.
