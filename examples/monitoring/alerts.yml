# Alert rules for Prometheus. docs/metrics.md says what to do about each.
groups:
  - name: ucm
    rules:
      - alert: UcmNotCaching
        expr: ucm_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs without its cache; its log says why"
      - alert: UcmNotReady
        expr: ucm_up - ucm_ready > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reaches its store and cannot use it; run ucm status"
      - alert: UcmTierDown
        expr: min by (store, tier) (ucm_tier_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.store }} is down, or takes no writes"
      - alert: UcmDamagedChunks
        expr: sum by (instance, tier) (increase(ucm_tier_errors_total{kind="damaged"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Chunks on the {{ $labels.tier }} tier failed their checksums; run ucm verify"
      - alert: UcmWrongChunks
        expr: sum by (instance) (increase(ucm_audited_chunks_total{outcome="mismatch"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Stored chunks differ from those that {{ $labels.instance }} has recomputed"
      - alert: UcmDroppingSaves
        expr: sum by (instance) (rate(ucm_dropped_saves_total[10m])) > 0.05
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Storage is slower than prefill on {{ $labels.instance }}, or cpu_size is too small"
      - alert: UcmLosingHits
        expr: >-
          sum by (instance, reason)
          (rate(ucm_missed_tokens_total{reason=~"unreadable|slow|too_large|unavailable"}[10m]))
          / on (instance) group_left sum by (instance) (rate(ucm_asked_tokens_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the tokens on {{ $labels.instance }} miss as {{ $labels.reason }}"
      - alert: UcmLeftPaused
        expr: max by (store, what) (ucm_paused) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The {{ $labels.what }} of {{ $labels.store }} are still paused; run ucm resume"
