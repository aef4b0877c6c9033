# It has no role and its token is never mounted. It gives admission policies a name to exempt.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpu-node-exporter.metadata" (list . dict) | nindent 2 }}
automountServiceAccountToken: false
