groups:
  - name: mooring
    rules:
      - alert: MooringNoLeader
        expr: absent(mooring_controller_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No controller is at work. Traffic flows, but no address follows its VM.
      - alert: MooringAgentDown
        expr: sum by (node) (mooring_natmaps) unless on (node) mooring_agent_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent of {{ $labels.node }} is down. Its addresses stay as they were last programmed.
      - alert: MooringStandbyNotProgrammed
        expr: sum by (node) (mooring_natmaps{role="Standby", programmed="false"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A VM is migrating to {{ $labels.node }}, which has not programmed its addresses. Cancel the migration.
      - alert: MooringAddressNotProgrammed
        expr: sum by (node) (mooring_natmaps{role="Active", programmed="false"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} does not serve an address that it should. See kubectl get natmaps."
      - alert: MooringAddressConflict
        expr: sum by (class) (mooring_class_addresses{phase="Conflict"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A Service shows another's address of class {{ $labels.class }}. See kubectl mooring doctor.
      - alert: MooringClassNearlyFull
        expr: mooring_class_free_addresses / mooring_class_usable_addresses < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Under a tenth of the {{ $labels.family }} addresses of class {{ $labels.class }} are free. Add a range.
      - alert: MooringNodeNearlyFull
        expr: mooring_agent_addresses / mooring_agent_max_addresses > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is near its limit on addresses. Raise agent.maxAddresses."
      # A flood of openings makes transient flows, which evict no established one.
      - alert: MooringFlowTableNearlyFull
        expr: mooring_agent_flows{table!="transient"} / mooring_agent_max_flows > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.table }} table of {{ $labels.node }} is nearly full. See kubectl mooring top.
      - alert: MooringNodeProblem
        expr: mooring_agent_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} reports {{ $labels.reason }}. Its NATNode gives the fix."
      - alert: MooringAgentErrors
        expr: increase(mooring_agent_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The kernel of {{ $labels.node }} keeps refusing the agent. See its log.
      - alert: MooringControllerErrors
        expr: sum(increase(mooring_controller_requests_total{outcome=~"refused|failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The controller's writes keep failing. See its log.
      - alert: MooringHistoryBehind
        expr: time() - max(mooring_history_recorded_timestamp_seconds > 0) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The controller cannot write who holds each address. See its log.
      - alert: MooringHistoryDropsRecords
        expr: sum(increase(mooring_history_dropped_records_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The address history drops records before their time. See kubectl get ipaddresshistoryslices -o yaml.
