# Example rules for Prometheus, for a scrape job that is called xfilter.
groups:
  - name: xfilter
    rules:
      - alert: XFilterDown
        expr: up{job="xfilter"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer, so no new attack is stopped.

      - alert: XFilterAttack
        expr: increase(xfilter_incidents_total{outcome=~"blocked|limited"}[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: An attack from {{ $labels.vm }} was blocked or limited; see xfilter incident list.

      - alert: XFilterAttackNotBlocked
        expr: increase(xfilter_incidents_total{outcome=~"would-block|would-limit|withheld"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: An attack from {{ $labels.vm }} was confirmed and not blocked.

      - alert: XFilterBrakeEngaged
        expr: xfilter_brake_engaged == 1
        labels: {severity: critical}
        annotations:
          summary: Many VMs on {{ $labels.instance }} have lost what used to answer them; check its uplink.

      - alert: XFilterUnattended
        expr: increase(xfilter_events_total{kind="unattended"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} was away or behind, so on-failure decided flows.

      - alert: XFilterPortUnfiltered
        expr: xfilter_vm_unfiltered == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A port of {{ $labels.vm }} has no filter; see xfilter vm show.

      - alert: XFilterGuestUnreadable
        expr: xfilter_vm_unreadable == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Senders in {{ $labels.vm }} cannot be found; see xfilter vm show.

      - alert: XFilterSendersUnknown
        expr: >-
          rate(xfilter_unknown_senders_total[10m]) > 0.5 * rate(xfilter_lookups_total[10m])
          and rate(xfilter_lookups_total[10m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most lookups in {{ $labels.vm }} name nobody.

      - alert: XFilterLookupsSlow
        expr: histogram_quantile(0.9, rate(xfilter_lookup_duration_seconds_bucket[10m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: New flows of {{ $labels.vm }} wait more than 10 ms for their verdict.

      - alert: XFilterShedding
        expr: rate(xfilter_shed_packets_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: New flows of {{ $labels.vm }} come faster than their senders are found.

      - alert: XFilterLosingEvents
        expr: increase(xfilter_lost_events_total[10m]) > 0 or xfilter_output_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The output {{ $labels.output }} fails on {{ $labels.instance }}; see xfilter doctor.

      - alert: XFilterLibvirtLost
        expr: xfilter_libvirt_lost == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: libvirt on {{ $labels.instance }} cannot be reached, so domains are not followed.

      - alert: XFilterFleetChangesWait
        expr: xfilter_fleet_connected == 0 or xfilter_fleet_unsent_changes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The rules on {{ $labels.instance }} are out of step with etcd; see xfilter fleet status.

      - alert: XFilterLinkDown
        expr: xfilter_link_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The link {{ $labels.link }} on {{ $labels.instance }} carries nothing; see xfilter link status.

      - alert: XFilterLinkBehind
        expr: increase(xfilter_link_cells_total{kind="missed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not kept the rate of the link {{ $labels.link }}, so its bound may not hold."
