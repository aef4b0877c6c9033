{{- /* Values that are valid alone but can't work together. This file renders nothing. */ -}}
{{- $web := .Values.web -}}
{{- $collectors := default dict .Values.collectors -}}
{{- if and (or $web.tlsSecret $web.basicAuthSecret) (not $web.configSecret) -}}
{{- fail "web.tlsSecret and web.basicAuthSecret need web.configSecret: its web-config.yaml is what protects the exporter" -}}
{{- end -}}
{{- if and $web.clientCertificateSecret (not $web.tlsSecret) -}}
{{- fail "web.clientCertificateSecret needs web.tlsSecret" -}}
{{- end -}}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.from) -}}
{{- fail "networkPolicy.from must name your Prometheus, or nothing can scrape the exporter" -}}
{{- end -}}
{{- if and .Values.networkPolicy.enabled .Values.hostNetwork -}}
{{- fail "networkPolicy.enabled would protect nothing with hostNetwork" -}}
{{- end -}}
{{- if and $collectors.filesystem (not .Values.hostRoot.enabled) -}}
{{- fail "collectors.filesystem needs hostRoot.enabled" -}}
{{- end -}}
{{- $seconds := dict -}}
{{- range $key, $text := pick .Values.monitor "interval" "scrapeTimeout" -}}
{{- $_ := set $seconds $key (mul (trimAll "sm" $text | atoi) (ternary 60 1 (hasSuffix "m" $text))) -}}
{{- end -}}
{{- if gt $seconds.scrapeTimeout $seconds.interval -}}
{{- fail "monitor.scrapeTimeout must not exceed monitor.interval, or the Prometheus Operator ignores the monitor" -}}
{{- end -}}
{{- range list "workloads" "processes" "allocations" -}}
{{- if and (get $collectors .) (not $.Values.attribution.enabled) -}}
{{- fail (printf "collectors.%s needs attribution.enabled" .) -}}
{{- end -}}
{{- end -}}
