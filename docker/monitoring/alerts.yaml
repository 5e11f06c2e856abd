# Prometheus alert rules for a scrape job whose name contains "mstar". docs/operate.md says what to do about each.
groups:
  - name: mstar
    rules:
      - alert: MstarDown
        expr: up{job=~".*mstar.*"} == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} does not answer its scrape."}

      - alert: MstarNotServing
        # Summed, since the status changes on the way from one to the other.
        expr: sum without (state) (mstar_state{state=~"recovering|failed"}) > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} has no replica of a node that it needs. /health says why."}

      - alert: MstarRequestsFailing
        # Only the routes that ask for work. Probes answer 503 by design, and polls would drown the rest.
        expr: |
          sum without (route, status) (rate(mstar_http_requests_total{route=~"/generate|/v1/videos|/v1/.*(completions|generations|sync)", status=~"5.."}[10m]))
            / sum without (route, status) (rate(mstar_http_requests_total{route=~"/generate|/v1/videos|/v1/.*(completions|generations|sync)"}[10m])) > 0.05
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."}

      - alert: MstarWorkFailing
        # A job that fails is still polled with 200, so only this counts it.
        expr: |
          sum without (modality, status) (increase(mstar_request_seconds_count{status=~"5.."}[30m]))
            / sum without (modality, status) (increase(mstar_request_seconds_count[30m])) > 0.25
        for: 10m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of the work that it accepts."}

      - alert: MstarSheddingLoad
        expr: |
          sum without (route, status) (rate(mstar_http_requests_total{route=~"/generate|/v1/videos|/v1/.*(completions|generations|sync)", status="429"}[10m]))
            / sum without (route, status) (rate(mstar_http_requests_total{route=~"/generate|/v1/videos|/v1/.*(completions|generations|sync)"}[10m])) > 0.05
        for: 10m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of its requests."}

      - alert: MstarJobStoreAway
        expr: mstar_job_store_up == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot reach its job database or folder."}

      - alert: MstarClaimsPaused
        # Over time, since a server that has found no room tries a job again now and then.
        expr: avg_over_time(mstar_claims_paused{reason!~".*_away"}[10m]) > 0.5
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} claims no job: {{ $labels.reason }}. /health says more."}

      - alert: MstarJobsStranded
        # The least of all servers, since one that can run them is enough.
        expr: min by (job) (mstar_jobs_unservable) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Every server of {{ $labels.job }} has jobs that it cannot run. Their notice says why."}

      - alert: MstarDomainSpent
        # A spent domain is tried again now and then, which must not resolve the alert.
        expr: |
          max without (state) (max_over_time(mstar_domain_state{state="spent"}[30m])) == 1
            and max without (state) (mstar_domain_state{state="serving"}) == 0
        for: 1m
        labels: {severity: ticket}
        annotations: {summary: "Domain {{ $labels.domain }} of {{ $labels.instance }} is out of restarts."}

      - alert: MstarDegraded
        expr: mstar_state{state="degraded"} == 1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} serves without some of its ranks, or without its job store."}

      - alert: MstarRestartingOften
        expr: increase(mstar_restarts_total[1h]) > 3
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} keeps restarting ranks. Look for one rank in recent_faults."}

      - alert: MstarSlowReplica
        expr: mstar_replica_slowdown > 1.5
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Replica {{ $labels.replica }} of {{ $labels.node }} takes {{ $value | humanize }} times as long as its peer."}

      - alert: MstarKvCacheFull
        expr: avg_over_time(mstar_kv_cache_usage_ratio[10m]) > 0.9
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Requests wait for the KV cache of replica {{ $labels.replica }} of {{ $labels.instance }}."}
