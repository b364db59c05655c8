{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.history.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: ipaddresshistories.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    kind: IPAddressHistory
    plural: ipaddresshistories
    singular: ipaddresshistory
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.since
      name: Since
      type: string
    - jsonPath: .spec.until
      name: Until
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          The time that the IPAddressHistorySlices cover. The controller writes the only
          one, named `cluster`.
        properties:
          spec:
            properties:
              gaps:
                description: >-
                  When no controller recorded, oldest first. What both began and ended in a gap
                  has no record.
                items:
                  properties:
                    from:
                      description: The last time that is known to be recorded.
                      format: date-time
                      type: string
                    until:
                      description: When recording began again.
                      format: date-time
                      type: string
                  required:
                  - from
                  - until
                  type: object
                maxItems: 128
                type: array
              retentionDays:
                description: How long a record is kept after it ends.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              since:
                description: What ended before this was never recorded, or has expired.
                format: date-time
                type: string
              until:
                description: Every change that the controller saw before this is in the slices.
                format: date-time
                type: string
            required:
            - retentionDays
            - since
            - until
            type: object
        required:
        - spec
        title: IPAddressHistory
        type: object
    served: true
    storage: true
{{- end }}
