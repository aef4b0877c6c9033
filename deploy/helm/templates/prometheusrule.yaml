{{- if include "gpu-node-exporter.rulesEnabled" . -}}
{{- $values := .Values.prometheusRule -}}

{{- /* In the rule files, a comment follows each tunable number and names it. */ -}}
{{- $files := list (.Files.Get "files/recording.yaml") (.Files.Get "files/alerts.yaml") -}}
{{- $text := join "\n---\n" $files -}}
{{- if not (contains "groups:" $text) -}}
{{- fail "files/ holds no rules: its entries must be symbolic links into the repository" -}}
{{- end -}}
{{- range $name, $number := $values.thresholds -}}
{{- $pattern := printf `-?[0-9][0-9.e+-]*( +# threshold: %s\b)` (regexQuoteMeta $name) -}}
{{- if not (regexMatch $pattern $text) -}}
{{- fail (printf "prometheusRule.thresholds: there is no threshold named %s" $name) -}}
{{- end -}}
{{- $text = regexReplaceAll $pattern $text (printf "%v${1}" $number) -}}
{{- end -}}

{{- $all := list -}}
{{- range splitList "\n---\n" $text -}}
{{- $all = concat $all (fromYaml .).groups -}}
{{- end -}}

{{- $groups := list -}}
{{- $unknown := default list $values.disabled -}}
{{- range $group := $all -}}
{{- $kept := list -}}
{{- range $rule := $group.rules -}}
{{- if $rule.alert -}}
{{- $unknown = without $unknown $rule.alert -}}
{{- $_ := set $rule "labels" (merge $rule.labels (default dict $values.alertLabels)) -}}
{{- $_ := set $rule.annotations "runbook_url" (replace "docs/runbook.md" $values.runbookUrl $rule.annotations.runbook_url) -}}
{{- end -}}
{{- if not (has $rule.alert (default list $values.disabled)) -}}
{{- $kept = append $kept $rule -}}
{{- end -}}
{{- end -}}
{{- if $kept -}}
{{- $groups = append $groups (set $group "rules" $kept) -}}
{{- end -}}
{{- end -}}
{{- with $unknown -}}
{{- fail (printf "prometheusRule.disabled: there is no alert named %s" (join ", " .)) -}}
{{- end -}}

apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpu-node-exporter.metadata" (list . $values.labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
