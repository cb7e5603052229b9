# Run with: promtool test rules ops/prometheus/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: one web of two is down, and all is well
    interval: 1m
    input_series:
      - {series: 'up{job="towline", instance="a"}', values: 0x70}
      - {series: 'up{job="towline", instance="b"}', values: 1x70}
      - {series: 'towline_workers_online{job="towline"}', values: 0x70}
      - {series: 'towline_jobs_ready{job="towline", type="noop"}', values: 0x70}
      - {series: 'towline_oldest_ready_job_seconds{job="towline"}', values: 0x70}
      - {series: 'towline_jobs_ended_total{job="towline", status="failed"}', values: 0+1x70}
      - {series: 'towline_jobs_ended_total{job="towline", status="done"}', values: 0+100x70}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 65m, exp_samples: []}
  - name: all is wrong
    interval: 1m
    input_series:
      - {series: 'up{job="towline"}', values: 0x70}
      - {series: 'towline_workers_online{job="towline"}', values: 0x70}
      - {series: 'towline_maintenance{job="towline"}', values: 1x70}
      - {series: 'towline_workers_blocked{job="towline"}', values: 1x70}
      - {series: 'towline_workers_drifted{job="towline"}', values: 1x70}
      - {series: 'towline_jobs_ready{job="towline", type="noop"}', values: 1x70}
      - {series: 'towline_oldest_ready_job_seconds{job="towline"}', values: 600+60x70}
      - {series: 'towline_jobs_ended_total{job="towline", status="failed"}', values: 0+1x70}
      - {series: 'towline_jobs_ended_total{job="towline", status="done"}', values: 0+5x70}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{}', value: 7}]
