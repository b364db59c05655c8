# Cases for `promtool test rules`. A check with no exp_alerts expects silence.
rule_files: [../../charts/mooring/files/alerts.yaml]
tests:
  - name: the leader is lost
    interval: 1m
    input_series:
      - {series: 'mooring_controller_leader{instance="a"}', values: 1x9 0x20}
      - {series: 'mooring_controller_leader{instance="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: MooringNoLeader, eval_time: 12m}
      - alertname: MooringNoLeader
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No controller is at work. Traffic flows, but no address follows its VM."}
  - name: agents stop, on a node of each datapath and on one with no address
    interval: 1m
    input_series:
      - {series: 'mooring_natmaps{node="fast", role="Active", programmed="true"}', values: 1x30}
      - {series: 'mooring_natmaps{node="plain", role="Active", programmed="true"}', values: 1x30}
      - {series: 'mooring_natmaps{node="well", role="Active", programmed="true"}', values: 1x30}
      - {series: 'mooring_agent_info{node="fast", datapath="ebpf"}', values: 1x9 stale}
      - {series: 'mooring_agent_info{node="plain", datapath="nftables"}', values: 1x9 stale}
      - {series: 'mooring_agent_info{node="idle", datapath="nftables"}', values: 1x9 stale}
      - {series: 'mooring_agent_info{node="well", datapath="nftables"}', values: 1x30}
    alert_rule_test:
      - {alertname: MooringAgentDown, eval_time: 12m}
      - alertname: MooringAgentDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {node: fast, severity: warning}
            exp_annotations: {summary: "The agent of fast is down. Its addresses stay as they were last programmed."}
          - exp_labels: {node: plain, severity: warning}
            exp_annotations: {summary: "The agent of plain is down. Its addresses stay as they were last programmed."}
  - name: maps stay unprogrammed
    interval: 1m
    input_series:
      - {series: 'mooring_natmaps{node="target", role="Standby", programmed="false"}', values: _x10 1x20}
      - {series: 'mooring_natmaps{node="ready", role="Standby", programmed="true"}', values: 1x30}
      - {series: 'mooring_natmaps{node="broken", role="Active", programmed="false"}', values: _x10 1x20}
    alert_rule_test:
      - {alertname: MooringStandbyNotProgrammed, eval_time: 10m}
      - alertname: MooringStandbyNotProgrammed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {node: target, severity: critical}
            exp_annotations: {summary: "A VM is migrating to target, which has not programmed its addresses. Cancel the migration."}
      - {alertname: MooringAddressNotProgrammed, eval_time: 12m}
      - alertname: MooringAddressNotProgrammed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {node: broken, severity: warning}
            exp_annotations: {summary: "broken does not serve an address that it should. See kubectl get natmaps."}
  - name: an address is in conflict
    interval: 1m
    input_series:
      - {series: 'mooring_class_addresses{class="public", phase="Conflict"}', values: 0x9 1x20}
      - {series: 'mooring_class_addresses{class="public", phase="Bound"}', values: 5x30}
    alert_rule_test:
      - {alertname: MooringAddressConflict, eval_time: 9m}
      - alertname: MooringAddressConflict
        eval_time: 16m
        exp_alerts:
          - exp_labels: {class: public, severity: warning}
            exp_annotations: {summary: "A Service shows another's address of class public. See kubectl mooring doctor."}
  - name: a class fills
    interval: 1m
    input_series:
      - {series: 'mooring_class_free_addresses{class="public", family="IPv4"}', values: 26x19 25x20}
      - {series: 'mooring_class_usable_addresses{class="public", family="IPv4"}', values: 254x40}
    alert_rule_test:
      - {alertname: MooringClassNearlyFull, eval_time: 19m}
      - alertname: MooringClassNearlyFull
        eval_time: 36m
        exp_alerts:
          - exp_labels: {class: public, family: IPv4, severity: warning}
            exp_annotations: {summary: "Under a tenth of the IPv4 addresses of class public are free. Add a range."}
  - name: a node fills
    interval: 1m
    input_series:
      - {series: 'mooring_agent_addresses{node="a"}', values: 90x19 91x20}
      - {series: 'mooring_agent_max_addresses{node="a"}', values: 100x40}
    alert_rule_test:
      - {alertname: MooringNodeNearlyFull, eval_time: 19m}
      - alertname: MooringNodeNearlyFull
        eval_time: 36m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations: {summary: "a is near its limit on addresses. Raise agent.maxAddresses."}
  - name: flow tables fill
    interval: 1m
    input_series:
      - {series: 'mooring_agent_flows{node="a", table="confirmed"}', values: 90x9 91x20}
      - {series: 'mooring_agent_flows{node="a", table="transient"}', values: 100x30}
      - {series: 'mooring_agent_max_flows{node="a", table="confirmed"}', values: 100x30}
      - {series: 'mooring_agent_max_flows{node="a", table="transient"}', values: 100x30}
    alert_rule_test:
      - {alertname: MooringFlowTableNearlyFull, eval_time: 9m}
      - alertname: MooringFlowTableNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {node: a, table: confirmed, severity: warning}
            exp_annotations: {summary: "The confirmed table of a is nearly full. See kubectl mooring top."}
  - name: a node has a problem
    interval: 1m
    input_series:
      - {series: 'mooring_agent_problems{node="a", reason="ForwardingOff"}', values: _x10 1x20}
    alert_rule_test:
      - {alertname: MooringNodeProblem, eval_time: 12m}
      - alertname: MooringNodeProblem
        eval_time: 16m
        exp_alerts:
          - exp_labels: {node: a, reason: ForwardingOff, severity: warning}
            exp_annotations: {summary: "a reports ForwardingOff. Its NATNode gives the fix."}
  - name: one node errs once, and another keeps erring
    interval: 1m
    input_series:
      - {series: 'mooring_agent_errors_total{node="once"}', values: 0 1x40}
      - {series: 'mooring_agent_errors_total{node="often"}', values: 0x19 1+1x20}
    alert_rule_test:
      - {alertname: MooringAgentErrors, eval_time: 15m}
      - alertname: MooringAgentErrors
        eval_time: 32m
        exp_alerts:
          - exp_labels: {node: often, severity: warning}
            exp_annotations: {summary: "The kernel of often keeps refusing the agent. See its log."}
  - name: writes conflict, and then are refused
    interval: 1m
    input_series:
      - {series: 'mooring_controller_requests_total{outcome="conflict"}', values: 0+1x40}
      - {series: 'mooring_controller_requests_total{outcome="refused"}', values: 0x19 1+1x20}
    alert_rule_test:
      - {alertname: MooringControllerErrors, eval_time: 15m}
      - alertname: MooringControllerErrors
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The controller's writes keep failing. See its log."}
  - name: the history fills up, and then stops
    interval: 1m
    input_series:
      - {series: 'mooring_history_recorded_timestamp_seconds{instance="a"}', values: 0+60x19 1200x20}
      - {series: 'mooring_history_dropped_records_total{instance="a"}', values: 0x9 3x30}
    alert_rule_test:
      - {alertname: MooringHistoryDropsRecords, eval_time: 5m}
      - alertname: MooringHistoryDropsRecords
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The address history drops records before their time. See kubectl get ipaddresshistoryslices -o yaml."}
      - {alertname: MooringHistoryBehind, eval_time: 24m}
      - alertname: MooringHistoryBehind
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The controller cannot write who holds each address. See its log."}
