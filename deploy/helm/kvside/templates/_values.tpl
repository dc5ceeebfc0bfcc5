{{/* Reading the values. */}}

{{/* A word of a command, quoted. Kubernetes would expand $(NAME) in it, and Helm would print a million as 1e+06. */}}
{{- define "kvside.word" -}}
{{ kindIs "string" . | ternary . (toJson .) | replace "$" "$$" | toJson }}
{{- end }}

{{/* A map of labels. Its values are text, also those that YAML or --set has read as true or 1. */}}
{{- define "kvside.textMap" -}}
{{- $text := dict }}
{{- range $name, $value := . }}
{{- $_ := set $text $name (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- toJson $text }}
{{- end }}

{{/* Takes (list NAME SIZE), and gives the size in MiB. */}}
{{- define "kvside.mebibytes" -}}
{{- $text := last . | toString | lower }}
{{- $form := "^([1-9][0-9]{0,7}) ?([mgt])(i|ib)?$" }}
{{- if not (regexMatch $form $text) }}
{{- fail (printf "%s must be a whole number of MiB, GiB or TiB, such as 64GiB, and not %s" (first .) (last . | toJson)) }}
{{- end }}
{{- $unit := get (dict "m" 1 "g" 1024 "t" 1048576) (regexReplaceAll $form $text "${2}") }}
{{- $mebibytes := regexReplaceAll $form $text "${1}" | atoi | mul $unit }}
{{- if gt $mebibytes 33554432 }}
{{- fail (printf "%s is %s, which is past the limit of 32TiB" (first .) (last .)) }}
{{- end }}
{{- $mebibytes }}
{{- end }}

{{/* Takes MiB, and gives a quantity of Kubernetes. */}}
{{- define "kvside.quantity" -}}
{{ if mod . 1024 }}{{ . }}Mi{{ else }}{{ div . 1024 }}Gi{{ end }}
{{- end }}

{{/* The sidecar's memory. A GiB in small pages takes 2 MiB of page tables. */}}
{{- define "kvside.memory" -}}
{{- $arena := include "kvside.mebibytes" (list "size" .Values.size) | atoi }}
{{- $overhead := include "kvside.mebibytes" (list "overhead" .Values.overhead) | atoi }}
{{- include "kvside.quantity" (add $arena (div $arena 512) $overhead) }}
{{- end }}

{{- define "kvside.image" -}}
{{ required "set image to the image that you built from deploy/Containerfile" .Values.image | toJson }}
{{- end }}

{{- define "kvside.nodeSelector" -}}
{{ include "kvside.textMap" (.Values.daemonset.nodeSelector | default (dict "kvside/enabled" "true")) }}
{{- end }}

{{- define "kvside.hostPath" -}}
{{- $path := clean .Values.daemonset.hostPath }}
{{- /* The sidecar's user becomes the owner of this directory. */}}
{{- if or (not (regexMatch "^/[^/]+/." $path)) (has $path (list "/dev/shm" "/run/shm" "/var/run" "/var/tmp")) }}
{{- fail (printf "daemonset.hostPath must be a directory for kvside alone, such as /dev/shm/kvside, and not %q" .Values.daemonset.hostPath) }}
{{- end }}
{{- toJson $path }}
{{- end }}
