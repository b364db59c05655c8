{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}
{{- if .Values.history.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: ipaddresshistoryslices.local.sdn.cozystack.io
spec:
  group: local.sdn.cozystack.io
  names:
    kind: IPAddressHistorySlice
    plural: ipaddresshistoryslices
    singular: ipaddresshistoryslice
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Who held some of the addresses, and when. The controller writes it, and
          `kubectl mooring history` reads it.
        properties:
          spec:
            properties:
              cursor:
                description: The last change that was written, so that a retry does not write it twice.
                nullable: true
                properties:
                  sequence:
                    format: int64
                    minimum: 0.0
                    type: integer
                  started:
                    description: When the controller that wrote it began to record.
                    format: date-time
                    type: string
                required:
                - sequence
                - started
                type: object
              dropped:
                description: What is still known of the records that were dropped for want of room.
                items:
                  description: >-
                    Some records of one namespace and family, which all lay within these addresses
                    and times.
                  properties:
                    count:
                      format: int64
                      minimum: 1.0
                      type: integer
                    firstAddress:
                      type: string
                    from:
                      description: The earliest start. Absent if unknown.
                      format: date-time
                      nullable: true
                      type: string
                    lastAddress:
                      type: string
                    namespace:
                      description: Absent if they were of several.
                      nullable: true
                      type: string
                    until:
                      description: The latest end.
                      format: date-time
                      type: string
                  required:
                  - count
                  - firstAddress
                  - lastAddress
                  - until
                  type: object
                maxItems: 64
                type: array
              records:
                description: In the order that they began.
                items:
                  description: One holder's time with one address.
                  properties:
                    address:
                      description: An address or a prefix.
                      type: string
                    from:
                      description: The bounds of a change's time. They are equal if a controller saw it happen.
                      properties:
                        earliest:
                          description: Absent if unknown.
                          format: date-time
                          nullable: true
                          type: string
                        latest:
                          description: When a controller saw it, or found that it had happened.
                          format: date-time
                          type: string
                      required:
                      - latest
                      type: object
                    kind:
                      enum:
                      - IPAddressClaim
                      - VirtualMachineInstance
                      - Pod
                      - Service
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                    uid:
                      type: string
                    until:
                      description: Absent while it lasts.
                      nullable: true
                      properties:
                        earliest:
                          description: Absent if unknown.
                          format: date-time
                          nullable: true
                          type: string
                        latest:
                          description: When a controller saw it, or found that it had happened.
                          format: date-time
                          type: string
                      required:
                      - latest
                      type: object
                  required:
                  - address
                  - from
                  - kind
                  - name
                  - namespace
                  - uid
                  type: object
                type: array
            type: object
        required:
        - spec
        title: IPAddressHistorySlice
        type: object
    served: true
    storage: true
{{- end }}
