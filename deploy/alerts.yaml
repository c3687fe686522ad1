# Prometheus alert rules for kvmesh. Name this file under `rule_files`, and the scrape job `kvmesh`.
groups:
  - name: kvmesh
    rules:
      - alert: KvmeshDown
        expr: up{job="kvmesh"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scraper's key."

      - alert: KvmeshNoGroup
        expr: sum by (job, model) (kvmesh_requests_awaiting_group) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests for {{ $labels.model }} wait for a group. See `kvmesh status`."

      - alert: KvmeshModelFailed
        expr: max by (job, model) (kvmesh_model_failed) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }}, or its latest update, cannot start. See `kvmesh status`."

      - alert: KvmeshErrors
        expr: >-
          sum by (job, model) (rate(kvmesh_tenant_requests_total{outcome="failed"}[5m]))
          / sum by (job, model) (rate(kvmesh_tenant_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} fail. The log has the reasons."

      - alert: KvmeshOverloaded
        expr: >-
          sum by (job, model) (rate(kvmesh_tenant_requests_total{outcome="overloaded"}[5m]))
          / sum by (job, model) (rate(kvmesh_tenant_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} refuses over 5% of its requests. Raise --max-replicas."

      - alert: KvmeshLongQueue
        expr: >-
          histogram_quantile(0.9,
          sum by (job, model, le) (rate(kvmesh_request_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the requests for {{ $labels.model }} wait over 10 s for their turn."

      - alert: KvmeshGroupsLost
        expr: sum by (job, model) (rate(kvmesh_failovers_total{cause="lost"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Groups of {{ $labels.model }} keep dying under requests."

      - alert: KvmeshHeadAway
        expr: min by (job) (kvmesh_directory_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ray's head does not answer, so no group can start or be replaced."

      - alert: KvmeshTenantsFileBroken
        expr: max by (job) (kvmesh_tenants_broken) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Changes to the tenants' file are not taken. /admin/usage says why."
