{{- $kind := include "gpu-node-exporter.monitorKind" . -}}
{{- if hasSuffix "Monitor" $kind -}}
apiVersion: monitoring.coreos.com/v1
kind: {{ $kind }}
metadata:
  {{- include "gpu-node-exporter.metadata" (list . .Values.monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu-node-exporter.selectorLabels" . | nindent 6 }}
  {{ ternary "endpoints" "podMetricsEndpoints" (eq $kind "ServiceMonitor") }}:
    - port: metrics
      scheme: {{ include "gpu-node-exporter.scheme" . }}
      interval: {{ .Values.monitor.interval }}
      scrapeTimeout: {{ .Values.monitor.scrapeTimeout }}
      honorLabels: true
      {{- with .Values.web.tlsSecret }}
      tlsConfig:
        serverName: {{ include "gpu-node-exporter.serverName" $ | quote }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- with $.Values.web.clientCertificateSecret }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
      {{- with .Values.web.basicAuthSecret }}
      basicAuth:
        username: {name: {{ quote . }}, key: username}
        password: {name: {{ quote . }}, key: password}
      {{- end }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "gpu-node-exporter.job" . | quote }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        # The default is the pod's address, which would start new series with every new pod.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        # These describe the exporter's own pod. Left on, they would pass for a GPU's workload on
        # every series that has none, even with honorLabels.
        - action: labeldrop
          regex: namespace|pod|container|service|endpoint
        {{- with .Values.monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.monitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
