{{/* Parts of the DaemonSet's pod. */}}

{{- define "gpu-node-exporter.arguments" -}}
- --web.listen-address=:{{ int .Values.port }}
- --node.name=$(NODE_NAME)
- --path.procfs=/host/proc
- --path.sysfs=/host/sys
- --log.level={{ .Values.log.level }}
- --log.format={{ .Values.log.format }}
- --compat={{ .Values.compat }}
{{- $collectors := deepCopy (default dict .Values.collectors) }}
{{- if .Values.hostRoot.enabled }}
- --path.rootfs=/host/root
{{- else }}
{{- $_ := set $collectors "filesystem" false }}
{{- end }}
{{- if .Values.attribution.enabled }}
- --path.container-logs=/host/container-logs
- --kubelet.relay-socket=/run/relay/relay.sock
{{- else }}
{{- $collectors = mergeOverwrite $collectors (dict "workloads" false "allocations" false) }}
{{- end }}
{{- range $name, $on := $collectors }}
- --{{ if not $on }}no-{{ end }}collector.{{ $name }}
{{- end }}
{{- with .Values.releaseFile }}
- {{ printf "--gpu.release-file=/host/release/%s" (base .) | quote }}
{{- end }}
{{- if .Values.training.directory }}
- --training.directory=/host/training
{{- end }}
{{- if .Values.web.configSecret }}
- --web.config.file=/etc/gpu-node-exporter/web-config.yaml
{{- end }}
{{- with .Values.demo }}
- {{ printf "--demo=%v" . | quote }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{/* What the exporter's container sees of the host. Each is mounted read-only at /host/NAME. */}}
{{- define "gpu-node-exporter.hostPaths" -}}
proc: {path: /proc, type: Directory}
sys: {path: /sys, type: Directory}
{{- if .Values.hostRoot.enabled }}
root: {path: /, type: Directory}
{{- end }}
{{- if .Values.attribution.enabled }}
container-logs: {path: {{ quote .Values.attribution.containerLogsDirectory }}, type: DirectoryOrCreate}
{{- end }}
{{- with .Values.releaseFile }}
release: {path: {{ dir . | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- with .Values.training.directory }}
training: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
{{- end -}}

{{/* Takes (list $ PATH TIMINGS). */}}
{{- define "gpu-node-exporter.probe" -}}
httpGet:
  path: {{ index . 1 }}
  port: metrics
  scheme: {{ include "gpu-node-exporter.scheme" (first .) | upper }}
{{- with last . }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Helm leaves a null in place where it cancels a key of an earlier --values file. */}}
{{- define "gpu-node-exporter.nodeSelector" -}}
{{- range $key, $value := .Values.nodeSelector }}
{{- if kindIs "string" $value }}
{{ quote $key }}: {{ quote $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "gpu-node-exporter.affinity" -}}
{{- if .Values.affinity -}}
{{- toYaml .Values.affinity -}}
{{- else if not .Values.demo -}}
{{- $terms := list -}}
{{- range $key, $values := .Values.gpuNodeLabels -}}
{{- if $values -}}
{{- $terms = append $terms (dict "matchExpressions" (list (dict "key" $key "operator" "In" "values" $values))) -}}
{{- else if kindIs "slice" $values -}}
{{- $terms = append $terms (dict "matchExpressions" (list (dict "key" $key "operator" "Exists"))) -}}
{{- end -}}
{{- end -}}
{{- with $terms -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      {{- toYaml . | nindent 6 }}
{{- end -}}
{{- end -}}
{{- end -}}

{{- define "gpu-node-exporter.podAnnotations" -}}
{{- $own := dict "kubectl.kubernetes.io/default-container" "exporter" -}}
{{- if eq (include "gpu-node-exporter.monitorKind" .) "annotations" -}}
{{- $own = merge $own (dict
  "prometheus.io/scrape" "true"
  "prometheus.io/port" (toString (int .Values.port))
  "prometheus.io/scheme" (include "gpu-node-exporter.scheme" .)) -}}
{{- end -}}
{{- merge dict (default dict .Values.podAnnotations) $own | toYaml -}}
{{- end -}}
