{{- $metallb := .Values.provisioners.metallb }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "mooring.name" . }}-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
    app.kubernetes.io/component: controller
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "mooring.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        {{- include "mooring.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: {{ include "mooring.name" . }}-controller
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      priorityClassName: system-cluster-critical
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (.Values.controller.nodeSelector | default dict) | toJson }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      affinity:
        {{- include "mooring.nodeAffinity" . | nindent 8 }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "mooring.selectorLabels" . | nindent 20 }}
                    app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: {{ include "mooring.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [mooring-controller]
          args:
            - --ledger={{ .Values.ledger.enabled }}
            - --attachments={{ .Values.attachments.enabled }}
            - --placement={{ .Values.placement.enabled }}
            {{- if .Values.history.enabled }}
            - --history-days={{ .Values.history.retentionDays }}
            {{- end }}
            {{- if .Values.provisioners.builtIn.enabled }}
            - --provisioner=built-in
            {{- end }}
            {{- if $metallb.enabled }}
            - --provisioner=metallb
            - {{ print "--metallb-namespace=" $metallb.namespace | quote }}
            - {{ print "--metallb-load-balancer-class=" $metallb.loadBalancerClass | quote }}
            {{- end }}
            - {{ print "--metallb-placeholder-namespace=" ($metallb.placeholderNamespace | default .Release.Namespace) | quote }}
            {{- if .Values.provisioners.cilium.enabled }}
            - --provisioner=cilium
            {{- end }}
            - {{ print "--cilium-placeholder-namespace=" .Release.Namespace | quote }}
            - {{ print "--agent-namespace=" .Release.Namespace | quote }}
            - --reuse-idle-claims={{ .Values.autoClaim.reuseIdleClaims }}
            - --allocate-node-ports={{ .Values.attachments.allocateLoadBalancerNodePorts }}
            {{- range .Values.attachments.dnsAnnotations }}
            - {{ print "--dns-annotation=" . | quote }}
            {{- end }}
            {{- range .Values.attachments.guards }}
            {{- $kind := required "each of attachments.guards needs a kind" .kind }}
            {{- $value := required "each of attachments.guards needs a requireValue" .requireValue }}
            - {{ printf "--guard=%s=%s" $kind $value | quote }}
            {{- end }}
            - {{ print "--service-proxy-name=" .Values.placement.serviceProxyName | quote }}
            {{- range .Values.placement.internalRanges }}
            - {{ print "--internal-range=" . | quote }}
            {{- end }}
            {{- range .Values.placement.ciliumNamespaces }}
            - {{ print "--cilium-namespace=" . | quote }}
            {{- end }}
            {{- if include "mooring.publishesRanges" . }}
            - --ranges-service={{ .Release.Namespace }}/{{ include "mooring.name" . }}-ranges
            {{- end }}
            {{- range .Values.placement.foreignRanges }}
            - {{ print "--foreign-range=" . | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: https
              containerPort: 9733
          {{- include "mooring.probes" (dict "port" 9734) | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.controller.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
---
# A drain takes one replica at a time, and is never blocked by a single or a broken one.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "mooring.name" . }}-controller
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mooring.labels" . | nindent 4 }}
    app.kubernetes.io/component: controller
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "mooring.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: controller
